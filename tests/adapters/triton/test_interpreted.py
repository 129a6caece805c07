"""The kernels in Triton's interpreter, which gets bfloat16 sums and casts to fp8 wrong."""

import contextlib

import pytest
import torch

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.shared.triton.tuning import AttentionTiles, GemvTiles, Tuning
from hexinfer.domain import AttentionSpec, EngineOptions, HexinferError, Layout
from hexinfer.domain.requests.outputs import join_deltas
from hexinfer.ports import InputQuantization, StepShape, Weight
from hexinfer.testing import AdapterContract
from hexinfer.wiring import build_engine, open_runtime
from support.families import contract
from support.models import oracle_logprobs, random_prompt
from support.prefix_lm import assert_follows_oracle
from support.triton_ops import Workload, host_adapter
from support.vision import SCORED, VisionModel, picture
from support.windows import keeping_every_block, save_windowed_model


class OurMatmuls(Tuning):
    """Our kernel takes up to 16 rows, and the library the rest."""

    def gemv(self, job):
        return GemvTiles(64, 256, warps=1) if job.operand_bytes > 1 else None

    def skinny(self, job):
        return {8: GemvTiles(64, 256, warps=2)} if job.operand_bytes == 2 else {}

    def library_rows(self, job):
        return 17

    def one_token(self, job):
        return AttentionTiles(16, 32, warps=4, stages=2), 64


TUNING = OurMatmuls(shared_memory=64 << 10, processors=4)
SPEC = AttentionSpec(6, 2, 32)
# The interpreter's numpy warns of the NaNs and infinities that a GPU takes in silence.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


class TestInterpreted(AdapterContract):
    adapter = host_adapter(TUNING)
    attention_backends = ("triton_attn", "turboquant")
    dtypes = ("float32", "float16")
    kv_dtypes = (
        "float32",
        "float16",
        "int8_per_token_head",
        "turboquant_4bit_nc",
        "turboquant_k3v4_nc",
        "turboquant_3bit_nc",
    )


@pytest.fixture
def runtime():
    return open_runtime(host_adapter(TUNING))


@pytest.mark.parametrize("layout", Layout)
@pytest.mark.parametrize("kv_dtype", ["bfloat16", "fp8_e4m3", "fp8_e5m2"])
def test_attention_reads_bfloat16_and_fp8_caches(runtime, kv_dtype, layout):
    workload = Workload(runtime, SPEC, [(300, 1), (40, 9)], torch.float16, kv_dtype, layout)
    workload.bind_attend().run(workload.shape)
    assert workload.worst_error() < 1e-3


@pytest.mark.parametrize("window", [None, 500])
def test_a_long_context_among_short_ones_is_split_and_merged(window):
    runtime = open_runtime(host_adapter(Tuning(shared_memory=64 << 10, processors=40)))
    spans = [(3, 1), (1500, 1), (1, 1), (290, 1)]
    workload = Workload(runtime, AttentionSpec(6, 1, 128, window), spans, torch.float32, "float32")
    command = workload.bind_attend()
    for _ in range(2):  # the second run finds the first one's counters
        workload.out.fill_(torch.nan)
        command.run(workload.shape)
        assert workload.worst_error() < 1e-5


@pytest.mark.parametrize(
    ("spec", "length"),
    [
        (SPEC, 1),
        (AttentionSpec(6, 2, 24, softcap=2.0, sinks=True), 400),
        (AttentionSpec(6, 2, 32, window=100), 333),
    ],
)
def test_one_token_stores_and_attends_as_one_command(runtime, spec, length):
    workload = Workload(runtime, spec, [(length, 1)], torch.float32, "float32")
    sinks = {"sinks": torch.linspace(0, 5, spec.heads)} if spec.sinks else {}
    assert workload.fused_error(normed=spec.sinks, **sinks) < 1e-5


def test_attention_takes_heads_of_512(runtime):
    workload = Workload(
        runtime, AttentionSpec(8, 1, 512), [(70, 1), (20, 5)], torch.float16, "float16"
    )
    workload.bind_attend().run(workload.shape)
    assert workload.worst_error() < 1e-3


def test_a_slot_past_the_cache_stores_nothing(runtime):
    workload = Workload(runtime, SPEC, [(2, 2)], torch.float32, "float32")
    before = workload.cache.planes["key"].clone()
    workload.batch.slots.copy_(torch.tensor([16, 2**31 - 1]))
    workload.bind_store(torch.ones(2, 320)).run(workload.shape)
    assert workload.cache.planes["key"].equal(before)


@pytest.mark.parametrize(
    ("capability", "kv_dtype", "cure"),
    [((7, 5), "bfloat16", "float16"), ((8, 6), "fp8_e5m2", "bfloat16")],
)
def test_the_cache_write_refuses_what_the_plan_would(capability, kv_dtype, cure):
    runtime = open_runtime(host_adapter(TUNING, capability))
    workload = Workload(runtime, SPEC, [(2, 2)], torch.float16, kv_dtype)
    with pytest.raises(HexinferError, match=f"compute capability .* --kv-cache-dtype {cure}"):
        workload.bind_store(torch.ones(2, 320, dtype=torch.float16))


def test_int8_sums_are_exact_on_a_device_with_no_int8_dot():
    runtime = open_runtime(
        host_adapter(Tuning(shared_memory=64 << 10, processors=4, int8_dot=False))
    )
    values = torch.full((1, 4098), 127, dtype=torch.int8)
    values[0, 2049:] = -127
    values[0, -1] = -126
    weight = Weight(values=values, scale=torch.ones(1), inputs=InputQuantization(scale=1.0))
    x, out = torch.full((1, 4098), 127.0), torch.zeros(1, 1)
    runtime.linear.bind(x, runtime.linear.pack([weight]), out).run(StepShape(1))
    assert out.item() == 127


def test_a_model_follows_transformers_through_prefill_and_decode(tiny_model):
    options = EngineOptions(max_num_seqs=2, max_num_batched_tokens=16, max_model_len=32)
    engine = build_engine(tiny_model, options, adapters=[host_adapter(TUNING)])
    prompt = random_prompt(20)
    engine.add(engine.prepare(prompt, SamplingParams(temperature=0, max_tokens=3, logprobs=0)))
    deltas = []
    while engine.unfinished:
        deltas += engine.step()
    answer = join_deltas(deltas, None, prompt["prompt_token_ids"]).outputs[0]
    expected = oracle_logprobs(tiny_model, [*prompt["prompt_token_ids"], *answer.token_ids])[19:]
    found = [
        step[token].logprob for token, step in zip(answer.token_ids, answer.logprobs, strict=True)
    ]
    assert found == pytest.approx(expected[range(3), answer.token_ids].tolist(), abs=1e-4)


def test_embeddings_with_ranges_follow_transformers_given_that_mask(tiny_model):
    options = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 32}
    llm = LLM(tiny_model, adapters=[host_adapter(TUNING)], enable_prompt_embeds=True, **options)
    rows = torch.randn(22, 96, generator=torch.Generator().manual_seed(0)) * 0.15
    prompt = {"prompt_embeds": rows, "bidirectional_ranges": [(1, 6), (9, 20)]}
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2, logprobs=3))
    assert_follows_oracle(tiny_model, prompt, result.outputs[0])


def test_windows_that_free_their_blocks_change_nothing(tmp_path):
    """Packed and plain layers lie in the same blocks, and the decode step has passed two."""
    model, answers = save_windowed_model(tmp_path), []
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 24, "max_model_len": 32}
    options |= {"block_size": 4, "kv_cache_dtype": "turboquant_k3v4_nc"}
    for context in (keeping_every_block(), contextlib.nullcontext()):
        with context:
            llm = LLM(model, adapters=[host_adapter(TUNING)], **options)
        params = SamplingParams(temperature=0, max_tokens=2, logprobs=3)
        answers.append(llm.generate(random_prompt(22), params)[0].outputs)
    assert llm.plan.cache_groups.has_windows and answers[0] == answers[1]


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text", "ministral3", "qwen3_5_text"])
def test_a_family_runs_on_these_kernels_alone(tmp_path, model_type):
    model, prompt = contract(model_type).tiny_model(tmp_path), random_prompt(26)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 32, "max_model_len": 32}
    llm = LLM(model.save(tmp_path), adapters=[host_adapter(TUNING)], **options)
    assert llm.plan.decisions["reference_ops"].value == "none"
    [result] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=2, logprobs=3))
    answer = result.outputs[0]
    expected = model.logprobs([*prompt["prompt_token_ids"], answer.token_ids[0]])[-2:]
    for step, row in zip(answer.logprobs, expected, strict=True):
        assert [each.logprob for each in step.values()] == pytest.approx(row[list(step)], abs=1e-4)


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_images_run_on_these_kernels_alone(tmp_path, name):
    model = VisionModel(name, tmp_path)
    options = {"max_num_seqs": 1, "max_num_batched_tokens": 48, "max_model_len": 48}
    llm = LLM(tmp_path, adapters=[host_adapter(TUNING)], **options)
    assert llm.plan.decisions["reference_ops"].value == "none"
    prompt = model.prompt([picture(24, 16)], "?")
    assert model.error(prompt, llm.generate(prompt, SCORED.replace(max_tokens=2))[0]) < 1e-3


@pytest.mark.parametrize("window", [None, 1030])
def test_a_few_queries_on_a_long_context_are_split_among_other_sequences(window):
    runtime = open_runtime(host_adapter(Tuning(shared_memory=64 << 10, processors=6)))
    spans = [(9, 9), (1290, 12), (70, 1), (1100, 3)]
    workload = Workload(runtime, AttentionSpec(3, 1, 24, window), spans, torch.float32, "float32")
    command = workload.bind_attend()
    for _ in range(2):  # the second run finds the first one's counters
        workload.out.fill_(torch.nan)
        command.run(workload.shape)
        assert workload.worst_error() < 1e-5
