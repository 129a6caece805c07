"""In float32, every architecture gives transformers' log-probabilities and its greedy tokens."""

import pytest
import torch

from hexinfer import LLM, SamplingParams
from support.models import (
    SMOLLM_135M,
    SMOLLM_360M,
    edit_json,
    oracle_logprobs,
    random_prompt,
    save_tiny_model,
)
from support.prose import PROSE

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 21, "max_window_layers": 1}


def rope(parameters):
    return {"rope_parameters": {"rope_theta": 500.0, **parameters}}


VARIANTS = {
    "llama": ("llama", {}),
    "llama-biases-tied": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama-one-kv-head-of-80": ("llama", {"num_key_value_heads": 1, "head_dim": 80}),
    "llama3-rope": ("llama", rope(LLAMA3)),
    "linear-rope": ("llama", rope({"rope_type": "linear", "factor": 3.0})),
    "yarn-rope": ("llama", rope(YARN)),
    "yarn-rope-tuned": (
        "llama",
        rope(
            YARN
            | {
                "beta_fast": 8.0,
                "beta_slow": 2.0,
                "truncate": False,
                "mscale": 1.0,
                "mscale_all_dim": 0.5,
            }
        ),
    ),
    "mistral-window": ("mistral", {"sliding_window": 21}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 21}),
    "qwen2-window": ("qwen2", QWEN_WINDOW),
    "qwen3": ("qwen3", {"head_dim": 32}),
}


def assert_matches_transformers(model, prompt, new_tokens=24, *, oracle=None, **options):
    params = SamplingParams(
        temperature=0, max_tokens=new_tokens, ignore_eos=True, logprobs=3, prompt_logprobs=0
    )
    with LLM(
        model, **{"device": "cpu", "dtype": "float32", "max_num_batched_tokens": 100} | options
    ) as llm:
        (result,) = llm.generate(prompt, params)
    answer, given = result.outputs[0], len(result.prompt_token_ids)
    expected = oracle_logprobs(oracle or model, result.prompt_token_ids + answer.token_ids[:-1])

    assert answer.token_ids == expected[given - 1 :].argmax(-1).tolist()
    assert result.prompt_logprobs[0] is None
    steps = result.prompt_logprobs[1:] + answer.logprobs
    assert [next(iter(step)) for step in steps] == result.prompt_token_ids[1:] + answer.token_ids
    for step, row in zip(steps, expected, strict=True):
        for token, found in step.items():
            assert found.logprob == pytest.approx(row[token].item(), abs=1e-3)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_tiny_model_matches_past_block_and_window_boundaries(variant, device, tmp_path):
    model_type, settings = VARIANTS[variant]
    model = save_tiny_model(tmp_path, model_type, **settings)
    assert_matches_transformers(model, random_prompt(245), device=device)


@pytest.mark.parametrize("model", [SMOLLM_135M, SMOLLM_360M])
def test_smollm_matches(model):
    assert_matches_transformers(model, PROSE[:600])


@pytest.mark.parametrize(
    "options",
    [
        {"kv_cache_layout": "NHD", "block_size": 5},
        {"linear_backend": "onednn"},
        {"attention_backend": "reference"},
    ],
    ids=["nhd", "onednn", "native-mixed-with-reference"],
)
def test_other_ways_to_run_match_too(tmp_path, options):
    assert_matches_transformers(save_tiny_model(tmp_path), random_prompt(140), **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_stay_16_bit_and_sum_in_float32(dtype, tmp_path):
    model = save_tiny_model(tmp_path, dtype=dtype)
    assert_matches_transformers(model, random_prompt(40), dtype="auto", kv_cache_dtype="float32")
    narrow, wide = (
        LLM(model, device="cpu", dtype=d).plan.memory.footprint for d in ("auto", "float32")
    )
    assert narrow.weights == pytest.approx(wide.weights / 2, rel=0.01)


@pytest.mark.parametrize("scaling", [LLAMA3, YARN, {"rope_type": "linear", "factor": 2.0}], ids=str)
def test_a_config_as_transformers_4_wrote_it_means_the_same(scaling, tmp_path):
    new, old = (
        save_tiny_model(tmp_path / name, "qwen2", **rope(scaling), **QWEN_WINDOW) for name in "ab"
    )
    old_scaling = {"type" if key == "rope_type" else key: value for key, value in scaling.items()}
    edit_json(
        old / "config.json",
        drop=("rope_parameters", "dtype", "layer_types"),
        rope_theta=500,
        rope_scaling=old_scaling,
        torch_dtype="float32",
    )
    assert_matches_transformers(old, random_prompt(140), oracle=new)
