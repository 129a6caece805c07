"""A model of six layers: against transformers, and against itself to the bit."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, SamplingParams
from hexinfer.adapters.shared.native.adapter import usable_isas
from support.models import oracle_logprobs, random_prompt
from support.turboquant import (
    LAYERS,
    PRESETS,
    chosen,
    quantised_logprobs,
    save_deep_model,
    scored_answer,
)

pytestmark = pytest.mark.native
SMALL = {"kv_cache_memory_bytes": "4MiB", "max_num_seqs": 4, "threads": 1}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_deep_model(tmp_path_factory.mktemp("deep"))


@pytest.mark.parametrize("device", ["auto", "reference"])
@pytest.mark.parametrize("preset", PRESETS)
def test_prefill_and_decode_follow_transformers_on_quantised_k_and_v(model, preset, device):
    with LLM(model, device=device, kv_cache_dtype=preset, max_num_batched_tokens=8, **SMALL) as llm:
        assert llm.plan.attention_backend == "turboquant"
        ids, found = scored_answer(llm, random_prompt(19), 5)
    assert (found - chosen(quantised_logprobs(model, ids, preset), ids)).abs().max() < 1e-3
    assert (found - chosen(oracle_logprobs(model, ids), ids)).abs().max() > 0.02


def test_a_checkpoints_scale_applies_to_fp8_keys_and_to_nothing_else(model, tmp_path):
    scaled = shutil.copytree(model, tmp_path / "scaled")
    scales = {
        f"model.layers.{layer}.self_attn.{name}_scale": torch.tensor(scale)
        for layer in range(LAYERS)
        for name, scale in (("k", 0.003), ("v", 7.0))
    }
    save_file(load_file(model / "model.safetensors") | scales, scaled / "model.safetensors")
    with LLM(scaled, kv_cache_dtype="turboquant_k8v4", **SMALL) as llm:
        ids, found = scored_answer(llm, random_prompt(12), 2)
    for scale, same in ((0.003, True), (1.0, False)):
        expected = chosen(quantised_logprobs(model, ids, "turboquant_k8v4", scale), ids)
        assert ((found - expected).abs().max() < 1e-3) == same


def answer(model, preset, others=0, **options):
    """Of a prompt that crosses the window and attention's segments, asked twice."""
    prompts = [*(random_prompt(9 + n, n) for n in range(others)), random_prompt(270)]
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=20)
    with LLM(model, kv_cache_dtype=preset, **SMALL | options) as llm:
        first, again = (llm.generate(prompts, params)[-1] for _ in range(2))
    assert again.num_cached_tokens
    assert again.outputs[0].logprobs == first.outputs[0].logprobs
    return first.outputs[0].logprobs


@pytest.mark.parametrize("preset", PRESETS)
def test_no_batch_chunk_thread_layout_cache_hit_or_isa_changes_a_bit(model, preset, monkeypatch):
    expected = answer(model, preset)
    assert answer(model, preset, others=3, threads=3, max_num_batched_tokens=23) == expected
    assert answer(model, preset, block_size=7, kv_cache_layout="NHD") == expected
    for isa in usable_isas()[1:]:
        monkeypatch.setenv("HEXINFER_CPU_ISA", isa)
        assert answer(model, preset) == expected, isa
