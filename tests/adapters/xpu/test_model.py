"""SmolLM2-135M with its attention and cache on the SYCL kernels, beside the reference adapter."""

import functools

import pytest
import torch

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.reference import ReferenceAdapter
from hexinfer.domain.requests.outputs import join_deltas
from hexinfer.wiring import build_engine
from support.prose import PROSE
from support.sycl import HAS_GPU, UNDER_TEST, AttentionOnly

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The prompt goes in two chunks, and the decodes after it have keys enough for two runs.
PROMPT, CHUNK, ANSWER = 96, 64, 6
XPU = UNDER_TEST if HAS_GPU else AttentionOnly()
pytestmark = pytest.mark.usefixtures("device")


def run(adapter, answer=None, **options):
    """The tokens, and each one's log-probability. A given `answer` is scored as more prompt."""
    limits = {"max_model_len": 128, "max_num_seqs": 1, "max_num_batched_tokens": CHUNK}
    with build_engine(MODEL, EngineOptions(**limits, **options), adapters=[adapter]) as engine:
        prompt = engine.tokenizer.encode(PROSE[:1000], add_special_tokens=False)[:PROMPT] + (
            answer or []
        )
        count = 1 if answer else ANSWER
        params = SamplingParams(temperature=0, max_tokens=count, logprobs=0, prompt_logprobs=0)
        engine.add(engine.prepare({"prompt_token_ids": prompt}, params))
        deltas = []
        while engine.unfinished:
            deltas += engine.step()
    result = join_deltas(deltas, None, prompt)
    tokens = [*prompt, *result.outputs[0].token_ids][: PROMPT + ANSWER]
    steps = [*result.prompt_logprobs, *result.outputs[0].logprobs][1 : len(tokens)]
    scores = [step[token].logprob for token, step in zip(tokens[1:], steps, strict=True)]
    return tokens[PROMPT:], torch.tensor(scores)


@functools.cache
def on_xpu(dtype, kv, layout, backend):
    options = {"kv_cache_dtype": kv, "kv_cache_layout": layout, "attention_backend": backend}
    return run(XPU, dtype=dtype, **options)


@functools.cache
def on_reference(answer):
    return run(ReferenceAdapter(), list(answer), dtype="float32")[1]


def distances(dtype, kv, backend):
    """Of each token's log-probability from the reference adapter's, in float32."""
    answer, scores = on_xpu(dtype, kv, "NHD", backend)
    found = (scores - on_reference(tuple(answer))).abs()
    print(f"{backend}, {dtype}, KV {kv}: mean {found.mean():.4f}, largest {found.max():.4f}")
    return found


@pytest.mark.parametrize(
    ("dtype", "kv"), [("float16", "auto"), ("bfloat16", "auto"), ("bfloat16", "fp8_e4m3")]
)
def test_it_is_as_near_the_reference_as_rounding_to_its_formats_allows(dtype, kv):
    """Plain torch attention in the same formats shows what their rounding alone costs."""
    found, rounding = (distances(dtype, kv, name) for name in ("flash_attn", "reference"))
    assert found.mean() < 1.5 * rounding.mean() and found.max() < 2 * rounding.max()
    coarsest = getattr(torch, dtype if kv == "auto" else "float8_e4m3fn")
    assert found.mean() < (4 if kv == "auto" else 1) * torch.finfo(coarsest).eps


@pytest.mark.parametrize("kv", ["auto", "fp8_e4m3"])
def test_both_layouts_give_identical_results(kv):
    nhd, hnd = (on_xpu("bfloat16", kv, layout, "flash_attn") for layout in ("NHD", "HND"))
    assert nhd[0] == hnd[0] and nhd[1].equal(hnd[1])
