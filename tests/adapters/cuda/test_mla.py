"""Latent attention and experts on the GPU: the contracts, DeepSeek's own sizes, and models."""

import attrs
import pytest
import torch
import triton

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.adapters.reference.ops.experts import ReferenceExperts
from hexinfer.ports import Expert, Norm, Router, StepShape
from hexinfer.testing import AdapterContract
from support.mla import V2_LITE, V2_LITE_EXPERTS, V32, LatentWorkload
from support.models import oracle_logprobs, random_prompt, save_tiny_model
from support.triton_ops import BLOCK, relative_error, spoil_unused_slots

RAGGED = [(4096, 1), (1, 1), (700, 130), (9000, 1), (2100, 67), (33, 1)]


class TestLatent(AdapterContract):
    """The experts' contract is in test_contracts.py."""

    adapter = CudaAdapter()
    attention_backends = ("triton_mla", "mla_sparse")


@pytest.mark.parametrize(
    ("heads", "kv_dtype"), [(16, "bfloat16"), (16, "fp8_e4m3"), (128, "bfloat16")]
)
def test_a_ragged_batch_of_latents_matches_float64(runtime, heads, kv_dtype):
    workload = LatentWorkload(
        runtime, attrs.evolve(V2_LITE, heads=heads), RAGGED, torch.bfloat16, kv_dtype
    )
    command = workload.bind_attend()
    workload.run(command)
    first = workload.out.clone()
    workload.run(command)
    assert workload.worst_error() < 0.01 and workload.out.equal(first)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_latents_are_stored_and_read_by_one_command_at_any_length(runtime, dtype):
    crowd = [(1100 + 61 * n, 2 + 3 * n) for n in range(20)]
    edges = [(n, n) for n in (2, 5, 63, 64, 65, 300)]
    for spans in ([(1, 1)], [(100, 1)], [(20_000, 1)], [(20_001, 32)], crowd, edges):
        workload = LatentWorkload(runtime, V2_LITE, spans, dtype, str(dtype).removeprefix("torch."))
        spoil_unused_slots(workload)
        command = workload.bind_attend().after(*workload.bind_stores())
        workload.run(command)
        first = workload.out.clone()
        workload.run(command)
        assert (workload.held("latent", workload.batch.slots) == 1).all()
        assert workload.worst_error() < 0.01 and workload.out.equal(first)


@pytest.mark.parametrize("spans", [RAGGED, [(9000, 1)]], ids=["ragged", "split"])
def test_v32_selects_the_best_2048_and_attends_to_them(runtime, spans):
    workload = LatentWorkload(runtime, V32, spans, torch.bfloat16, "bfloat16")
    workload.run(workload.bind_select(), workload.bind_attend_selected())
    assert workload.share_of_best_selected() > 0.999
    assert workload.worst_error(sparse=True) < 0.01


@pytest.mark.slow
def test_latents_past_the_first_2_to_the_31_elements_are_reached(runtime):
    unused = 2**31 // (BLOCK * V32.latent_size)
    workload = LatentWorkload(
        runtime, V32, [(2500, 1), (40, 3)], torch.bfloat16, "bfloat16", unused
    )
    workload.run(*workload.bind_stores(), workload.bind_attend())
    assert (
        workload.held("latent", workload.batch.slots) == 1
    ).all() and workload.worst_error() < 0.01
    workload.run(workload.bind_select(), workload.bind_attend_selected())
    assert workload.worst_error(sparse=True) < 0.01


@pytest.mark.parametrize("quantize", [False, True])
def test_v2_lites_experts_follow_the_reference_in_every_tile(runtime, quantize):
    def normal(*shape):
        return torch.randn(shape, device="cuda") * shape[-1] ** -0.5

    torch.manual_seed(0)
    spec, wide = V2_LITE_EXPERTS, (V2_LITE_EXPERTS.inner, V2_LITE_EXPERTS.width)
    layers = (wide, wide, wide[::-1])
    experts = [Expert(*(normal(*each).bfloat16() for each in layers)) for _ in range(spec.count)]
    router, norm = Router(normal(spec.count, spec.width)), Norm(normal(spec.width) + 1, 1e-6)
    x = normal(2000, spec.width).bfloat16()
    outs = [torch.zeros_like(x) for _ in range(2)]
    ops = (runtime.experts, ReferenceExperts(runtime))
    commands = [
        op.bind(x, op.pack(spec, router, experts, quantize=quantize), out, norm=norm)
        for op, out in zip(ops, outs, strict=True)
    ]
    for rows in (1, 2, 3, 64, 300, 2000):
        for command, out in zip(commands, outs, strict=True):
            out.zero_()
            command.run(StepShape(rows))
        assert relative_error(outs[0], outs[1].double()) < (0.03 if quantize else 0.01)


@pytest.mark.parametrize("model_type", ["deepseek_v2", "deepseek_v3", "youtu", "deepseek_v32"])
def test_a_model_follows_transformers_under_graphs(model_type, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path, model_type)
    limits = {"kv_cache_memory_bytes": "16MiB", "max_num_batched_tokens": 32, "max_num_seqs": 4}
    params = SamplingParams(
        temperature=0, max_tokens=20, ignore_eos=True, logprobs=0, prompt_logprobs=0
    )
    with LLM(model, device="cuda", **limits) as llm:
        assert llm.plan.graphs and llm.plan.decisions["reference_ops"].value == "none"
        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: pytest.fail("It compiles."))
        outputs = llm.generate([random_prompt(length, length) for length in (5, 40, 270)], params)
    for output in outputs:
        answer = output.outputs[0]
        ids, steps = [*output.prompt_token_ids, *answer.token_ids], output.prompt_logprobs[1:]
        expected = oracle_logprobs(model, ids)[range(len(ids) - 1), ids[1:]]
        found = [s[t].logprob for t, s in zip(ids[1:], [*steps, *answer.logprobs], strict=True)]
        assert found == pytest.approx(expected.tolist(), abs=1e-3)
