"""On a CPU a token's logits are the same to the bit, however it came to be computed."""

import attrs
import pytest
import torch

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.cpu_x86 import hexinfer_adapter
from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.wiring import build_engine
from support.logits import LogitRecorder
from support.models import random_prompt, save_tiny_model

pytestmark = pytest.mark.native

# The window and the context both cross attention's segments of 128.
PROMPT = random_prompt(270)
PARAMS = SamplingParams(max_tokens=20, ignore_eos=True, seed=1, top_p=0.9, top_k=50, logprobs=2)
FORMATS = {
    "bfloat16": {},
    "float32": {"dtype": "float32"},
    "float16": {"dtype": "float16"},
    "w8a8": {"quantization": "w8a8"},
    "w4a8": {"quantization": "w4a8"},
    "w8a8-fp8-kv": {"quantization": "w8a8", "kv_cache_dtype": "fp8"},
    "w8a8-int8-kv": {"quantization": "w8a8", "kv_cache_dtype": "int8_per_token_head"},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    window = {"use_sliding_window": True, "sliding_window": 150, "max_window_layers": 1}
    folder = tmp_path_factory.mktemp("invariance")
    return save_tiny_model(folder, "qwen3", dtype=torch.bfloat16, head_dim=40, **window)


class Run:
    def __init__(self, model, options, isa=None):
        self.recorder = LogitRecorder(attrs.evolve(hexinfer_adapter(), isa=isa))
        self.engine = build_engine(model, EngineOptions(**options), adapters=[self.recorder])

    def answer(self, others=()):
        """The logits and log-probabilities of PROMPT's answer, queued behind the others."""
        engine, steps = self.engine, []
        for prompt, params in [*others, (PROMPT, PARAMS)]:
            wanted = engine.add(engine.prepare(prompt, params))
        while engine.unfinished:
            self.recorder.rows.clear()
            for delta, logits in zip(engine.step(), self.recorder.rows, strict=True):
                if delta.request_id == wanted:
                    steps.append((logits.view(torch.int32).tolist(), delta.logprobs))
        return steps


@pytest.fixture(scope="module", params=FORMATS)
def alone(request, model):
    options = FORMATS[request.param] | {"threads": 1}
    return options, Run(model, options).answer()


@pytest.mark.parametrize(
    "change",
    [
        {"max_num_batched_tokens": 1},
        {"max_num_batched_tokens": 16},
        {"threads": 3},
        {"block_size": 7, "kv_cache_layout": "NHD"},
    ],
    ids=str,
)
def test_chunks_threads_and_layout_change_no_bit(model, alone, change):
    options, expected = alone
    assert Run(model, options | change).answer() == expected


@pytest.mark.parametrize("isa", usable_isas()[1:])
def test_the_isa_changes_no_bit(model, alone, isa):
    options, expected = alone
    assert Run(model, options, isa).answer() == expected


def test_31_other_sequences_change_no_bit(model, alone):
    options, expected = alone
    others = [(random_prompt(1 + 3 * i, i), SamplingParams(max_tokens=9 + i)) for i in range(31)]
    assert Run(model, options | {"threads": 2}).answer(others) == expected


def test_a_cache_hit_changes_no_bit(model, alone):
    options, expected = alone
    run = Run(model, options)
    run.answer()
    assert run.answer() == expected
    assert run.engine.stats().prefix_hits == 256


@pytest.mark.parametrize("prefix_caching", [False, True])
def test_preemption_changes_no_bit(model, alone, prefix_caching):
    options, expected = alone
    per_token = Run(model, options).engine.plan.kv_bytes_per_token
    tight = {"kv_cache_memory_bytes": 23 * 16 * per_token, "enable_prefix_caching": prefix_caching}
    run = Run(model, options | tight)
    # Together they grow by more than the window gives back.
    params = SamplingParams(max_tokens=60, ignore_eos=True)
    assert run.answer([(random_prompt(30, seed), params) for seed in (1, 2, 3)]) == expected
    assert run.engine.stats().preemptions > 0


def test_onednn_changes_no_bit_of_an_int8_model(model):
    options = {"quantization": "w8a8"}
    assert (
        Run(model, options | {"linear_backend": "onednn"}).answer() == Run(model, options).answer()
    )
