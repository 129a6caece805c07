"""MTP and EAGLE-3 heads on random weights: their logits, and answers that they do not change."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, SamplingParams
from hexinfer.domain import HexinferError
from hexinfer.wiring import plan_model
from support.families import contract
from support.models import edit_json, random_prompt
from support.ranks import threaded_llm
from support.speculators import (
    ALWAYS,
    Eagle3Oracle,
    MtpOracle,
    assert_head_follows,
    draft_logits,
    save_eagle3,
    save_with_mtp,
)

SMALL = {"max_model_len": 64, "max_num_seqs": 4, "max_num_batched_tokens": 16}
# Among so few tokens a random head is often right. Lookup is kept out of its way.
FEW = SamplingParams(allowed_token_ids=[5, 6], max_tokens=9, logprobs=2, seed=1)
HEAD = ALWAYS | {"prompt_lookup_min": 64}
PROMPTS = [random_prompt(21), random_prompt(3, seed=1)]


def answers(llm, prompts=PROMPTS):
    return [result.outputs for result in llm.generate(prompts, FEW)]


def assert_drafts_as(oracle, model, config):
    with LLM(model, threads=1, **SMALL) as llm:
        plain = answers(llm)
    with LLM(model, threads=1, speculative_config=config, **SMALL) as llm, draft_logits() as found:
        assert answers(llm) == plain
        assert answers(llm, PROMPTS[:1]) == plain[:1]  # from both prefix caches
        stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens and not stats.used_blocks
    assert_head_follows(oracle, found[::3] + found[-3:])


@pytest.mark.parametrize(
    "model_type",
    [
        "deepseek_v3",
        "glm4_moe",
        "qwen3_5_text",
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ("glm4_moe_lite", "deepseek_v32", "qwen3_5_moe_text", "qwen3_next")
        ),
    ],
)
def test_an_mtp_layer_gives_transformers_logits_and_changes_no_bit(tmp_path, model_type):
    model = save_with_mtp(tmp_path, model_type)
    assert_drafts_as(MtpOracle(model), model, HEAD | {"method": "mtp"})


@pytest.mark.parametrize(
    "settings",
    [
        {"norm_before_residual": True, "norm_before_fc": True},
        {"kind": "qwen3", "drafted": 320}
        | dict.fromkeys(("fc_norm", "norm_output", "embed_requires_grad"), True),
    ],
)
def test_an_eagle3_head_gives_the_oracles_logits_and_changes_no_bit(
    tiny_model, tmp_path, settings, caplog
):
    head = save_eagle3(tmp_path, tiny_model, **settings)
    config = HEAD | {"model": head, "quantization": "none"}
    assert_drafts_as(Eagle3Oracle(head, tiny_model), tiny_model, config)
    assert "does not use" not in caplog.text


def test_a_head_on_the_first_rank_drafts_for_all(tiny_model, tmp_path):
    head = save_eagle3(tmp_path, tiny_model)
    config = HEAD | {"model": head, "quantization": "none"}
    with threaded_llm(tiny_model, 2, speculative_config=config) as llm, draft_logits() as found:
        drafted = answers(llm)
        assert llm.engine.stats().accepted_tokens
    with LLM(tiny_model) as llm:
        assert drafted == answers(llm)
    assert_head_follows(Eagle3Oracle(head, tiny_model), found[-4:])


def test_a_head_that_missed_a_prompt_drafts_from_what_follows(tiny_model, tmp_path):
    config = HEAD | {"model": save_eagle3(tmp_path, tiny_model)}
    with LLM(tiny_model, speculative_config=config, **SMALL) as llm:
        first, before = answers(llm), llm.engine.stats().accepted_tokens
        llm.engine._drafter.reset()
        assert answers(llm) == first
        assert llm.engine.stats().prefix_hits and llm.engine.stats().accepted_tokens > before


def test_a_head_is_planned_without_the_table_and_head_that_it_shares(tmp_path):
    model = save_with_mtp(tmp_path, "qwen3_5_text")
    stored = load_file(model / "model.safetensors")
    plan = plan_model(model, EngineOptions(speculative_config="mtp"))
    own = sum(tensor.nbytes for name, tensor in stored.items() if name.startswith("mtp."))
    assert plan.draft.memory.footprint.weights == own


def test_a_model_with_no_mtp_layer_is_refused(tiny_model, tmp_path):
    with pytest.raises(HexinferError, match="LlamaForCausalLM has no MTP layer"):
        LLM(tiny_model, speculative_config="mtp")
    stripped = contract("glm4_moe").tiny_model(tmp_path)
    with pytest.raises(HexinferError, match="saved without its MTP layer"):
        LLM(stripped, speculative_config="mtp")


def test_a_head_for_another_model_is_refused(tiny_model, tmp_path):
    head = save_eagle3(tmp_path, tiny_model)

    def refused(said):
        with pytest.raises(HexinferError, match=said):
            LLM(tiny_model, speculative_config={"model": head})

    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"d2t": torch.full((100,), 300)}, head / "model.safetensors")
    refused("d2t must map its 100 tokens")
    edit_json(head / "config.json", eagle_aux_hidden_state_layer_ids=[2, 16, 29])
    refused("must name layers from 0 to 2")
    (narrow := tmp_path / "narrow").mkdir()
    contract("llama").tiny_model(narrow)
    save_eagle3(head, narrow)
    refused("is for a width of 64")
    edit_json(head / "config.json", drop=["speculators_model_type"])
    refused("not an EAGLE-3 head in the speculators format")
