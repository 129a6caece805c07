"""Sizes that the contracts are too small to reach."""

import attrs
import pytest
import torch

from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.adapters.shared.triton.runtime import triton_kernels
from hexinfer.domain import AttentionSpec, DType, HexinferError, KVDType, Layout, kv_dtype_refusal
from hexinfer.ports import Norm, StepShape, Weight
from hexinfer.testing.contracts.sample import Sampler
from hexinfer.testing.harness.harness import Harness
from hexinfer.testing.harness.variants import Variant
from hexinfer.testing.oracles.sample import Row
from support.triton_ops import BLOCK, Workload, relative_error, spoil_unused_slots

LLAMA = AttentionSpec(32, 8, 128)
# Rounding the weights and then the output to 16 bits.
ERROR = {torch.float16: 6e-4, torch.bfloat16: 4e-3}


def require(*dtypes):
    for dtype in dtypes:
        name = str(dtype).removeprefix("torch.")
        if refusal := kv_dtype_refusal(KVDType(name), CudaAdapter().probe()):
            pytest.skip(refusal)


def hold_attention(workload, **sinks):
    command = workload.bind_attend(**sinks)
    command.run(workload.shape)
    assert workload.worst_error(**sinks) < ERROR[workload.out.dtype]
    first = workload.out.clone()
    for _ in range(20):
        workload.out.fill_(torch.nan)
        command.run(workload.shape)
        assert workload.out.equal(first), "The result depends on which program finishes first."


def hold_chain(links, shape, state, start):
    """Each reads what the one before wrote, so their graph must equal them run one by one."""
    state.copy_(start)
    for link in links:
        link.run(shape)
        torch.cuda.synchronize()
    expected, graph = state.clone(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for link in links:
            link.run(shape)
    state.copy_(start)
    graph.replay()
    assert state.equal(expected)


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8_e4m3", "fp8_e5m2", "int8_per_token_head"])
def test_a_ragged_batch_matches_float64(runtime, kv_dtype):
    require(torch.bfloat16, kv_dtype)
    spans = [(9000, 1), (700, 700), (1, 1), (2100, 333), *((50 * n + 1, 1) for n in range(30))]
    hold_attention(Workload(runtime, LLAMA, spans, torch.bfloat16, kv_dtype))


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("spec", [LLAMA, AttentionSpec(9, 3, 64), AttentionSpec(8, 4, 256, 4096)])
def test_a_few_queries_on_a_long_context_match_float64(runtime, spec, kv_dtype):
    require(torch.bfloat16, kv_dtype)
    alone, crowd = [(20_000, 32)], [(1100 + 7 * n, 2 + 5 * n) for n in range(40)]
    for spans in (alone, [(300, 300), (9001, 129), (50, 1), (1026, 2), (1025, 2)], crowd):
        hold_attention(Workload(runtime, spec, spans, torch.bfloat16, kv_dtype))


@pytest.mark.parametrize(
    ("window", "kv_dtype"),
    [(5, "float16"), (512, "fp8_e4m3"), (700, "float16"), (1500, "fp8_e5m2")],
)
def test_prompts_see_only_their_window(runtime, window, kv_dtype):
    require(kv_dtype)
    spans = [(3000, 3000), (130, 130), (900, 257), (40, 1), (2, 2), (4000, 90)]
    spec = AttentionSpec(6, 2, 128, window)
    hold_attention(Workload(runtime, spec, spans, torch.float16, kv_dtype))


def test_each_row_of_a_prompt_has_its_sink_once(runtime):
    spec, spans = AttentionSpec(16, 2, 64, sinks=True), [(300, 300), (5000, 9), (70, 1)]
    workload = Workload(runtime, spec, spans, torch.float16, "float16")
    hold_attention(workload, sinks=torch.linspace(0, 9, 16, device="cuda"))


@pytest.mark.parametrize("kv_dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_prompts_read_every_fp8_code_and_no_unused_slot(runtime, kv_dtype):
    require(torch.bfloat16, kv_dtype)
    spec = attrs.evolve(LLAMA, scale=LLAMA.scale / (100 if kv_dtype == "fp8_e4m3" else 10_000))
    workload = Workload(runtime, spec, [(333, 333), (129, 2)], torch.bfloat16, kv_dtype)
    for plane in workload.cache.planes.values():
        codes = torch.randint(256, plane.shape, device="cuda").byte().view(plane.dtype)
        plane.copy_(codes.float().nan_to_num(0, 0, 0))
    spoil_unused_slots(workload)
    hold_attention(workload)


@pytest.mark.parametrize(
    "spec", [LLAMA, AttentionSpec(32, 8, 64), AttentionSpec(14, 2, 96, window=777, sinks=True)]
)
def test_one_token_stores_and_attends_as_one_command(runtime, spec):
    require(torch.bfloat16)
    sinks = {"sinks": torch.linspace(0, 5, spec.heads, device="cuda")} if spec.sinks else {}
    for length in (1, 17, 257, 1000, 20_000):
        workload = Workload(runtime, spec, [(length, 1)], torch.bfloat16, "bfloat16")
        assert workload.fused_error(normed=spec.sinks, **sinks) < 2 * ERROR[torch.bfloat16]


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("spec", [LLAMA, AttentionSpec(9, 3, 64), AttentionSpec(2, 2, 128)])
def test_prompts_that_end_anywhere_in_a_tile_ignore_the_unused_slots(runtime, spec, dtype, layout):
    require(dtype)
    edges = [(n, n) for n in (2, 31, 33, 127, 128, 129, 257)] + [(128, 2), (129, 2), (3000, 1500)]
    spans = [span for edge in edges for span in (edge, (7, 1))]
    workload = Workload(runtime, spec, spans, dtype, str(dtype).removeprefix("torch."), layout)
    spoil_unused_slots(workload)
    hold_attention(workload)


@pytest.mark.parametrize("count", [0, -1, 10_000])
@pytest.mark.parametrize("spoiled", [{0}, {1}, {2}, {0, 1, 2}], ids=str)
def test_prompts_that_do_not_fit_the_step_are_skipped(runtime, spoiled, count):
    spans = [(300, 300), (900, 40), (2000, 700)]
    workload = Workload(runtime, LLAMA, spans, torch.float16, "float16")
    command, counts = workload.bind_attend(), workload.batch.query_counts
    command.run(workload.shape)
    assert workload.worst_error() < ERROR[torch.float16]
    right, sizes = workload.out.clone(), counts.tolist()

    counts[list(spoiled)] = count
    workload.out.zero_()
    command.run(workload.shape)
    for index, found in enumerate(workload.out.split(sizes)):
        assert not found.any() if index in spoiled else found.equal(right.split(sizes)[index])

    counts.copy_(torch.tensor(sizes))
    command.run(workload.shape)
    assert workload.out.equal(right)


@pytest.mark.parametrize("quantize", [False, True])
def test_products_that_start_early_wait_for_their_inputs(runtime, quantize):
    torch.manual_seed(0)
    weight = runtime.linear.pack(
        [Weight(values=torch.randn(4112, 4112).half() / 64, quantize=quantize)]
    )
    start = torch.randn(8, 4112, device="cuda").half()
    a, b, norm = start.clone(), start.clone(), Norm(torch.ones(4112, device="cuda"), 1e-6)
    links = [runtime.linear.bind(a, weight, b), runtime.linear.bind(b, weight, a, norm=norm)] * 20
    for shape in (StepShape(1, 1, 1), StepShape(8, 8, 8)):
        hold_chain(links, shape, a, start)


@pytest.mark.parametrize("prompt", [(4000, 4000), (20_000, 32)])
@pytest.mark.parametrize("spec", [LLAMA, AttentionSpec(32, 8, 128, softcap=30.0)])
def test_decoding_beside_a_prompt_follows_the_store_and_precedes_the_product(runtime, spec, prompt):
    spans = [prompt, (9000, 1), *((n, 1) for n in range(1, 30))]
    workload = Workload(runtime, spec, spans, torch.float16, "float16")
    start = torch.randn(workload.shape.tokens, 6144, device="cuda").half()
    qkv, norm = start.clone(), Norm(torch.ones(4096, device="cuda"), 1e-6)
    workload.queries = qkv[:, :4096]
    weight = runtime.linear.pack([Weight(values=torch.randn(6144, 4096).half() / 64)])
    product = runtime.linear.bind(workload.out, weight, qkv, norm=norm)
    links = [workload.bind_store(qkv), workload.bind_attend(), product]
    hold_chain(links * 10, workload.shape, qkv, start)


@pytest.mark.parametrize("sink", [False, True])
@pytest.mark.parametrize("kv_dtype", ["fp8_e4m3", "fp8_e5m2"])
def test_sums_stay_accurate_in_fp8_at_128k_tokens(runtime, kv_dtype, sink):
    require(kv_dtype)
    spans = [(1 << 17, 1), (1 << 17, 5)]
    workload = Workload(runtime, AttentionSpec(8, 2, 128), spans, torch.bfloat16, kv_dtype)
    keys, values = workload.cache.planes["key"], workload.cache.planes["value"]
    values.copy_(values.float() + 2)  # a sum that only grows shows what each addition drops
    if sink:
        # One key outweighs each other by e^17, and the others still decide the result.
        workload.queries.fill_(0.5)
        keys.copy_(keys.float() / 16)
        for block in workload.batch.block_tables[:, 0].tolist():
            keys[block, 0], values[block, 0] = 3.0, 0.0
    hold_attention(workload)


def test_queries_beyond_float16_s_range_attend_to_an_fp8_cache(runtime):
    require("fp8_e4m3")
    spec = attrs.evolve(LLAMA, scale=LLAMA.scale / 2**20)
    workload = Workload(runtime, spec, [(500, 1), (60, 60)], torch.bfloat16, "fp8_e4m3")
    workload.queries *= 2**20
    hold_attention(workload)


@pytest.mark.parametrize("layout", Layout)
def test_offsets_are_right_past_2_to_the_31_elements(runtime, layout):
    unused = 2**31 // (BLOCK * LLAMA.kv_heads * LLAMA.head_size) + 1
    spans = [(600, 1), (40, 40)]
    workload = Workload(runtime, LLAMA, spans, torch.float16, "int8_per_token_head", layout, unused)
    qkv = torch.randn(41, 48, 128, device="cuda", dtype=torch.float16)
    workload.bind_store(qkv.flatten(1)).run(workload.shape)
    assert relative_error(workload.held("key", 1), qkv[1:, 32:40].double()) < 0.01
    assert relative_error(workload.held("value", 1), qkv[1:, 40:].double()) < 0.01
    assert workload.cache.planes["key"][:unused].view(torch.int64).max() == 0
    hold_attention(workload)


@pytest.mark.parametrize("capability", [(7, 5), (8, 6), (9, 0)])
def test_each_card_s_tiles_compute_the_same(capability):
    """Another card's tuning, run on this one."""
    facts = CudaAdapter().probe()
    if capability > (facts.cuda_capability or (0, 0)):
        pytest.skip("its tiles need a newer card")
    tuning = choose_tuning(capability, {7: 64, 8: 99, 9: 227}[capability[0]] << 10, 40)
    kernels = triton_kernels(TorchDevice("cuda"), facts, tuning)
    hold_attention(Workload(kernels, LLAMA, [(3000, 1), (300, 200)], torch.float16, "float16"))

    torch.manual_seed(0)
    x = torch.randint(-127, 128, (1100, 1024), device="cuda").half()
    x[:, 0] = 127  # so that each row's scale is 1
    values = torch.randint(-128, 128, (1000, 1024), dtype=torch.int8)
    exact = x.double() @ values.cuda().double().T
    out = torch.empty(exact.shape, device="cuda")
    for weight in (Weight(values=values, scale=torch.ones(1000)), Weight(values=values.half())):
        command = kernels.linear.bind(x, kernels.linear.pack([weight]), out)
        for rows in (1, 16, 17, 64, 65, 129, 300, 1100):
            out.fill_(torch.nan)
            command.run(StepShape(rows))
            assert out[:rows].double().equal(exact[:rows]) and out[rows:].isnan().all()


@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8_e4m3"])
@pytest.mark.parametrize("size", [64, 80, 96, 256])
def test_each_head_size_attends_within_a_window(runtime, size, kv_dtype):
    require(torch.bfloat16, kv_dtype)
    spec, spans = AttentionSpec(14, 2, size, window=777), [(2000, 1), (1200, 500), (30, 1)]
    hold_attention(Workload(runtime, spec, spans, torch.bfloat16, kv_dtype, Layout.HND))


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(3000, 2064), (2040, 8208), (16_390, 1040), (201, 7168)]
)
def test_few_rows_sum_exactly_in_each_layer_s_tiles(runtime, outputs, inputs):
    torch.manual_seed(0)
    x, weights = (torch.randint(-4, 5, (rows, inputs)).half().cuda() for rows in (18, outputs))
    residual = torch.randint(-4, 5, (18, outputs)).float().cuda()
    exact, out = x.double() @ weights.double().T + residual, torch.empty_like(residual)
    packed = runtime.linear.pack([Weight(values=weights)])
    command = runtime.linear.bind(x, packed, out, residual=residual)
    for rows in (1, 2, 8, 9, 16, 17):
        out.fill_(torch.nan)
        command.run(StepShape(rows))
        assert out[:rows].double().equal(exact[:rows]) and out[rows:].isnan().all()


def test_a_tensor_on_the_host_is_refused(runtime):
    tokens, out = torch.zeros(2, dtype=torch.int32), torch.zeros(2, 8, device="cuda")
    with pytest.raises(HexinferError, match="cpu and cuda"):
        runtime.embed.bind(tokens, torch.ones_like(out), out)


@pytest.mark.parametrize(
    "row",
    [Row(), Row(top_k=50), Row(top_p=0.9), Row(temperature=0.7, top_k=900, top_p=0.8, min_p=1e-4)],
)
def test_sampling_a_full_vocabulary_matches_python_s_floats(row):
    backend = next(b for b in CudaAdapter.platform.backends if b.name == "triton_attn")
    variant = Variant(
        dtype=DType.FLOAT32,
        linear_backend="native",
        backend=backend,
        kv_dtype=KVDType.FLOAT32,
        layout=Layout.NHD,
    )
    harness = Harness(CudaAdapter(), variant, threads=1)
    Sampler.of(harness, 128_256, 128_000).hold(harness.normal(128_256, scale=4), row)
