"""Whole models on the GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from transformers import AutoConfig, AutoModelForCausalLM

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.adapters.cuda import CudaAdapter
from hexinfer.self_check import check_kernels
from hexinfer.wiring import build_engine
from support import ahead
from support.logits import LogitRecorder
from support.models import edit_json, oracle_logprobs, random_prompt
from support.triton_ops import relative_error

WIDE = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2048,
}
CHECKPOINTS = Path(__file__).parents[2] / "data" / "llmcompressor"
SMALL = {"device": "cuda", "kv_cache_memory_bytes": "256MiB", "max_num_batched_tokens": 256}


def greedy(count, **more):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)


def test_the_self_check_passes():
    check_kernels(CudaAdapter())


@pytest.mark.parametrize(
    "options", [{}, {"enforce_eager": True}, {"attention_backend": "reference"}]
)
def test_running_a_step_ahead_follows_transformers_through_preemption(tiny_model, options):
    prompts = [random_prompt(5 + 9 * n, seed=n) for n in range(7)]
    limits = {"kv_cache_memory_bytes": 14 * 16 * 768, "max_num_batched_tokens": 32}
    with LLM(tiny_model, device="cuda", max_num_seqs=6, **limits, **options) as llm:
        assert llm.plan.graphs == ("enforce_eager" not in options)
        params = [greedy(30 + 3 * n, logprobs=0, prompt_logprobs=0) for n in range(7)]
        outputs = llm.generate(prompts, params)
        assert llm.engine.stats().preemptions
    for output in outputs:
        answer = output.outputs[0]
        ids, steps = [*output.prompt_token_ids, *answer.token_ids], output.prompt_logprobs[1:]
        expected = oracle_logprobs(tiny_model, ids)[range(len(ids) - 1), ids[1:]]
        found = [s[t].logprob for t, s in zip(ids[1:], [*steps, *answer.logprobs], strict=True)]
        assert found == pytest.approx(expected.tolist(), abs=1e-3)


def test_penalties_and_masks_that_trail_the_model_give_the_cpus_answers(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        expected = ahead.answers(llm, ahead.CONSTRAINED)
    with LLM(tiny_model, device="cuda", **ahead.SMALL) as llm:
        assert ahead.answers(llm, ahead.CONSTRAINED) == expected
        assert llm.engine.stats().preemptions


@pytest.mark.parametrize("quantization", [None, "w8a8"])
def test_no_request_compiles_a_kernel(tiny_model, quantization, monkeypatch):
    with LLM(tiny_model, dtype="float16", quantization=quantization, **SMALL) as llm:
        monkeypatch.setattr(triton.JITFunction, "run", lambda *_, **__: pytest.fail("It compiles."))
        params = SamplingParams(max_tokens=9, top_k=5, top_p=0.9, logprobs=2, ignore_eos=True)
        for count, length in ((1, 1), (1, 16), (3, 17), (40, 5), (2, 400)):
            prompts = [random_prompt(length, seed) for seed in range(count)]
            assert {len(o.outputs[0].token_ids) for o in llm.generate(prompts, params)} == {9}


@pytest.mark.parametrize("folder", sorted(CHECKPOINTS.iterdir()), ids=lambda folder: folder.name)
def test_a_w8a8_checkpoint_follows_the_reference(folder):
    def logprobs(**options):
        with LLM(folder, dtype="float32", **options) as llm:
            output = llm.generate(random_prompt(40, vocabulary=64), greedy(1, prompt_logprobs=0))[0]
        steps = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
        return torch.tensor([step[token].logprob for token, step in steps])

    # A last bit may tip a rounding to int8, and so move the tokens after it a little.
    errors = (logprobs(**SMALL) - logprobs(device="reference")).abs()
    assert errors.min() < 1e-5 and errors.mean() < 0.02


def test_running_out_of_memory_gives_the_budget_and_the_flag(model_copy):
    edit_json(model_copy / "config.json", max_position_embeddings=1 << 16)
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(HexinferError, match=r"out of memory.*budget.*--kv-cache-memory-bytes"):
            LLM(model_copy, device="cuda", kv_cache_memory_bytes="3GiB")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_8b_widths_are_as_close_to_float32_as_transformers_own_bfloat16(tmp_path):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("the GPU has no bfloat16")
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = AutoConfig.for_model("llama", num_hidden_layers=4, **WIDE)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    prompt, runs = random_prompt(300, vocabulary=128_000), {}
    for eager in (False, True):
        recorder = LogitRecorder(CudaAdapter())
        options = EngineOptions(enforce_eager=eager, **SMALL)
        with build_engine(tmp_path, options, adapters=[recorder]) as engine:
            assert engine.plan.graphs != eager
            recorder.rows.clear()
            engine.add(engine.prepare(prompt, greedy(64, prompt_logprobs=0)))
            ids = list(prompt["prompt_token_ids"])
            while engine.unfinished:
                ids += [token for delta in engine.step() for token in delta.token_ids]
        runs[eager] = torch.tensor([ids[:-1]], device="cuda"), torch.stack(recorder.rows)
    for eager, (ids, found) in runs.items():
        with torch.no_grad():
            exact, theirs = (
                AutoModelForCausalLM.from_pretrained(tmp_path, dtype=dtype).cuda()(ids).logits[0]
                for dtype in (torch.float32, torch.bfloat16)
            )
        for phase, rows in (("prefill", slice(300)), ("decode", slice(300, None))):
            ours, peer = (relative_error(each[rows], exact[rows]) for each in (found, theirs))
            print(f"{eager=} {phase}: {ours:.4f}, transformers {peer:.4f}, {ours / peer:.2f}x")
            assert ours <= 1.5 * peer


# In a new process, what the device loses to the first capture, and to replaying each graph once.
CAPTURE = """
import sys, torch
from hexinfer import LLM
from hexinfer.adapters.cuda.device import CudaDevice
from hexinfer.ports.program import bucket_shapes

def free():
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]

def capture_and_replay(device, commands):
    before, program = free(), device.compile(commands)
    for shape in bucket_shapes(device._buckets, device._mixed):
        program.run(shape)
    return before - free()

if sys.argv[2] == "taken":
    CudaDevice.measure_graphs = capture_and_replay
llm = LLM(sys.argv[1], load_format="dummy", kv_cache_memory_bytes="1GiB")
print(llm.plan.memory.footprint.graphs)
"""


@pytest.mark.slow
def test_the_graph_estimate_is_within_a_quarter_of_what_capture_takes(tmp_path):
    if not CudaAdapter().probe().measures_graph_memory:
        pytest.skip("only NVIDIA's graphs are measured")
    shape = {"model_type": "llama", "dtype": "float16", "num_hidden_layers": 32}
    (tmp_path / "config.json").write_text(json.dumps(WIDE | shape | {"intermediate_size": 1024}))
    estimate, taken = (
        int(subprocess.check_output([sys.executable, "-c", CAPTURE, tmp_path, which]))
        for which in ("estimate", "taken")
    )
    print(f"estimate {estimate / 2**20:.0f} MiB, taken {taken / 2**20:.0f} MiB")
    assert estimate > 0 and estimate == pytest.approx(taken, rel=0.25)
