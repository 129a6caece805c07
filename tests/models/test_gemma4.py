"""What FamilyContract leaves out for Gemma 4: published configs, shared windows and refusals."""

import json

import attrs
import pytest
import torch

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.models.loading import weights
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from hexinfer.wiring import build_engine, plan_model
from support.families import GEMMA_4, GEMMA_4_LARGE
from support.kv_transfer import decode, engines, prefill
from support.models import random_prompt

PROMPT = random_prompt(90)["prompt_token_ids"]
SMALL = {"max_model_len": 128, "max_num_seqs": 2, "dtype": "float32", "threads": 1, "device": "cpu"}


def logprobs(model, **options):
    with build_engine(model, EngineOptions(**SMALL | options)) as engine:
        return engine.logits(PROMPT).log_softmax(-1)


def default_sizes(folder, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4_text", **settings}))
    return folder


def test_layers_share_a_window_that_frees_its_blocks_and_a_cached_prefix(tmp_path):
    model = TinyModel(tiny_config("gemma4_text", GEMMA_4), tmp_path)
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    with LLM(model, **SMALL, block_size=4, max_num_batched_tokens=16) as llm:
        assert [(kind.window, kind.layers) for kind in llm.plan.kv_kinds] == [(None, 1), (21, 1)]
        first, again = (llm.generate({"prompt_token_ids": PROMPT}, params)[0] for _ in range(2))
    answer = first.outputs[0]
    expected = model.logprobs([*PROMPT, *answer.token_ids])[len(PROMPT) - 1 :]
    for step, token, row in zip(answer.logprobs, answer.token_ids, expected, strict=False):
        assert step[token].logprob == pytest.approx(row[token].item(), abs=1e-3)
    assert again.num_cached_tokens and again.outputs[0].logprobs == answer.logprobs


@pytest.mark.parametrize("settings", [GEMMA_4, GEMMA_4_LARGE], ids=["shared KV", "K as V"])
def test_a_transferred_prompt_and_drafts_keep_the_bits(tmp_path, settings):
    model = TinyModel(tiny_config("gemma4_text", settings), tmp_path)
    prompt, options = {"prompt_token_ids": PROMPT}, {"block_size": 4, "max_num_batched_tokens": 16}
    params = SamplingParams(max_tokens=38, seed=1, logprobs=2, allowed_token_ids=[5, 6])
    drafting = {"speculative_config": "ngram", "kv_cache_layout": "NHD", "block_size": 6}
    with engines(model, decoder=drafting, **SMALL, **options) as (sender, receiver):
        output = decode(receiver, prompt, params, prefill(sender, prompt))
        stats = receiver.stats()
    with LLM(model, **SMALL) as llm:
        assert output.outputs == llm.generate(prompt, params)[0].outputs
    assert output.num_cached_tokens == len(PROMPT) - 1
    assert 0 < stats.accepted_tokens < stats.draft_tokens


def test_the_published_keys_give_global_heads_of_512(tmp_path):
    config = tiny_config("gemma4_text", GEMMA_4_LARGE | {"head_dim": 256})
    del config["per_layer_config"]
    model = TinyModel(config | {"global_head_dim": 512, "num_global_key_value_heads": 1}, tmp_path)
    with build_engine(model, EngineOptions(**SMALL)) as engine:
        heads = [(layer.head_size, layer.kv_heads) for layer in engine.plan.model.attention]
        found = engine.logits(PROMPT).log_softmax(-1)
    assert heads == [(256, 2), (512, 1)]
    torch.testing.assert_close(found, model.logprobs(PROMPT), atol=1e-3, rtol=0)


def test_balancing_for_4_bits_changes_nothing_with_k_as_v(tmp_path, monkeypatch):
    """The layers are balanced, and then left as floats."""
    model = TinyModel(tiny_config("gemma4_text", GEMMA_4_LARGE), tmp_path)
    for name in model.names:
        if name.endswith("k_proj.weight"):
            model.read(name, (), None)[:, ::3] *= 0.2
    monkeypatch.setattr(weights, "is_balanced", lambda scheme: True)
    torch.testing.assert_close(logprobs(model), model.logprobs(PROMPT), atol=1e-3, rtol=0)


def test_w4a8_makes_the_per_layer_table_6_bits_and_the_plan_counts_it(tmp_path):
    settings = GEMMA_4 | {"hidden_size_per_layer_input": 64, "vocab_size_per_layer_input": 4096}
    model, options = (
        TinyModel(tiny_config("gemma4_text", settings), tmp_path),
        EngineOptions(**SMALL),
    )
    for each in (options, attrs.evolve(options, quantization="w4a8")):
        planned = plan_model(model, each).memory.footprint.weights
        with build_engine(model, each) as engine:
            assert engine.plan.memory.footprint.weights == pytest.approx(planned, rel=0.2)
            assert engine.logits(PROMPT).isfinite().all()
    assert planned < 4096 * 256 * 2


@pytest.mark.parametrize(
    ("profile", "dtype", "backend"),
    [
        ("h100", "auto", "triton_attn"),
        ("l4", "float32", "triton_attn"),
        ("mi300x", "bfloat16", "triton_attn"),
        ("mi300x", "float32", "reference"),
        ("t4", "auto", "reference"),
    ],
)
def test_heads_of_512_get_a_gpus_own_kernels_where_they_fit(tmp_path, profile, dtype, backend):
    folder = default_sizes(tmp_path, dtype="bfloat16", num_hidden_layers=6)
    plan = plan_model(folder, EngineOptions(max_model_len=4096, dtype=dtype), profile=profile)
    assert plan.attention_backend == backend


@pytest.mark.parametrize(
    ("settings", "options", "name"),
    [
        ({}, {"enable_prompt_embeds": True}, "per-layer embeddings"),
        ({}, {"tensor_parallel_size": 2}, "per-layer embeddings"),
        (
            {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 6},
            {"tensor_parallel_size": 2},
            "shared KV",
        ),
        ({}, {"kv_cache_dtype": "turboquant_4bit_nc"}, "head size 512"),
        ({"num_kv_shared_layers": 26}, {}, "num_kv_shared_layers"),
        ({"per_layer_config": {"05": {"intermediate_size": 8}}}, {}, "per_layer_config"),
        ({"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention"),
    ],
    ids=str,
)
def test_what_cannot_run_is_refused_from_the_config(tmp_path, settings, options, name):
    with pytest.raises(HexinferError, match=name):
        plan_model(default_sizes(tmp_path, **settings), EngineOptions(**options), profile="h100")
