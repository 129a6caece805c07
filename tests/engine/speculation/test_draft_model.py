"""A draft model changes how many steps an answer takes, and nothing else."""

import json
import shutil

import pytest

from hexinfer import LLM, EngineOptions, SamplingParams, StructuredOutputsParams
from hexinfer.domain import HexinferError
from hexinfer.wiring import plan_model
from support.families import contract
from support.models import edit_json, random_prompt, save_byte_tokenizer, save_tiny_model
from support.ranks import threaded_llm
from support.speculators import ALWAYS, draft_logits

SCORED = SamplingParams(max_tokens=30, logprobs=2, seed=1, ignore_eos=True)
FORM = StructuredOutputsParams(regex=r'\{"name": "[a-z]{2,6}", "legs": [0-9]{1,2}\}')
SETTINGS = [
    SCORED.replace(temperature=0),
    SCORED.replace(temperature=0.7, top_p=0.9, n=2, min_tokens=7, ignore_eos=False),
    SCORED.replace(temperature=0.7, repetition_penalty=1.4, frequency_penalty=0.6),
    SCORED.replace(temperature=0.7, structured_outputs=FORM, presence_penalty=1, ignore_eos=False),
    SCORED.replace(allowed_token_ids=[64, 65, 66], bad_words=["abc"], stop=["ccb"]),
    SCORED.replace(structured_outputs=StructuredOutputsParams(regex="[ab]+"), stop=["bba"]),
]
PROMPTS = [random_prompt(18 + seed, seed // 2) for seed in range(len(SETTINGS))]


def answers(llm, settings=SETTINGS):
    return [each.outputs for each in llm.generate(PROMPTS[: len(settings)], settings)]


@pytest.fixture(scope="module")
def plain(tiny_model):
    with LLM(tiny_model) as llm:
        return answers(llm)


@pytest.fixture(scope="module")
def rough(tiny_model):
    """The model itself in 4 bits, which is right about half of the time."""
    return ALWAYS | {"model": tiny_model, "quantization": "w4a8"}


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_num_batched_tokens": 9, "enable_prefix_caching": False},
        {"block_size": 4, "max_model_len": 56, "kv_cache_memory_bytes": 120 * 768},
    ],
    ids=["roomy", "short steps", "preempted"],
)
def test_answers_are_the_same_to_the_bit(tiny_model, plain, rough, options):
    with LLM(tiny_model, speculative_config=rough, threads=1, **options) as llm:
        assert answers(llm) == plain
        stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens <= 3 * stats.drafts
    assert bool(stats.preemptions) == ("block_size" in options) and not stats.used_blocks


def test_a_twin_is_always_right_since_it_shares_the_noise_the_penalties_and_the_grammar(
    tiny_model, plain
):
    twin = ALWAYS | {"model": tiny_model, "quantization": "none", "prompt_lookup_min": 64}
    with LLM(tiny_model, speculative_config=twin, threads=1) as llm:
        for _ in range(2):  # and then from both prefix caches
            assert answers(llm, SETTINGS[:4]) == plain[:4]
        stats = llm.engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 150


def test_tokens_that_a_grammar_forces_are_drafted_with_no_model(tiny_model, plain):
    with LLM(tiny_model, speculative_config={"prompt_lookup_min": 64}) as llm:
        assert llm.generate(PROMPTS[3], SETTINGS[3])[0].outputs == plain[3]
        stats = llm.engine.stats()
    assert stats.accepted_tokens == stats.draft_tokens > 0


def test_a_draft_that_costs_more_than_it_saves_hardly_runs(tiny_model, plain):
    dear = {"model": tiny_model, "quantization": "none"}
    with LLM(tiny_model, speculative_config=dear) as llm, draft_logits() as found:
        assert answers(llm, SETTINGS[:1]) == plain[:1]
    assert len(found) <= 1


@pytest.mark.parametrize("vocabulary", [258, 400])
def test_a_draft_may_have_another_family_padding_and_context(
    tiny_model, plain, tmp_path, vocabulary
):
    save_tiny_model(tmp_path, "mistral", vocab_size=vocabulary, sliding_window=12)
    save_byte_tokenizer(tmp_path)
    config = ALWAYS | {"model": tmp_path, "max_model_len": 36}
    with LLM(tiny_model, speculative_config=config, threads=1) as llm, draft_logits() as found:
        assert answers(llm) == plain
        padding = {"prompt_token_ids": [319, 1, 2]}
        for past_its_table in ({"logit_bias": {300: 1}}, {"bad_words": ["ab"]}):
            [result] = llm.generate(padding, SCORED.replace(**past_its_table))
            assert len(result.outputs[0].token_ids) == 30
    assert max(len(tokens) + len(draft) for tokens, draft, _ in found) == 36


@pytest.mark.parametrize("model_type", ["gemma3_text", "qwen3_5_text"])
def test_windows_and_recurrent_state_are_taken_back(tiny_model, tmp_path, model_type):
    model = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    save_byte_tokenizer(model)
    settings = [SCORED.replace(allowed_token_ids=[5, 6]), SETTINGS[3]]
    options = {"block_size": 4, "max_model_len": 64, "threads": 1}
    with LLM(model, **options) as llm:
        expected = answers(llm, settings)
    with LLM(model, speculative_config=ALWAYS | {"model": tiny_model}, **options) as llm:
        assert answers(llm, settings) == expected
        stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens and not stats.used_blocks


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (1, 2)])
def test_a_draft_on_the_first_rank_serves_all(tiny_model, plain, rough, size, stages):
    options = {"speculative_config": rough, "max_num_seqs": 1 if stages > 1 else None}
    with threaded_llm(tiny_model, size, stages=stages, **options) as llm:
        assert answers(llm, SETTINGS[:4]) == plain[:4]
        assert llm.engine.stats().accepted_tokens


def test_a_salt_keeps_the_drafts_cache_apart_too(tiny_model, rough):
    with LLM(tiny_model, speculative_config=rough) as llm:
        pool = llm.engine._drafter._network._cache._blocks.pool
        for salt in ("a", "a", "b"):
            llm.generate(PROMPTS[0] | {"cache_salt": salt}, SCORED.replace(max_tokens=4))
        assert len(pool._by_content) == 2


def test_the_plan_counts_the_draft(tiny_model, rough):
    alone, plan = (
        plan_model(tiny_model, EngineOptions(speculative_config=config)) for config in (None, rough)
    )
    draft = plan.draft.memory
    assert plan.as_json()["memory"]["draft"] == draft.footprint.total + draft.kv_cache
    assert plan.memory.footprint.total - alone.memory.footprint.total == plan.memory.footprint.draft
    assert plan.draft.quantization.name == "w4a8" and alone.draft is None


def test_a_draft_whose_tokens_mean_something_else_is_refused_before_loading(tiny_model, tmp_path):
    draft = shutil.copytree(tiny_model, tmp_path / "draft")
    (draft / "model.safetensors").unlink()
    definition = json.loads((draft / "tokenizer.json").read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (draft / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(HexinferError, match="its token 64 is 'b', and the model's is 'a'"):
        LLM(tiny_model, speculative_config={"model": draft})
    bare = save_tiny_model(tmp_path / "bare", vocab_size=300)
    with pytest.raises(HexinferError, match="The draft has 300 tokens and the model 320"):
        LLM(tiny_model, speculative_config={"model": bare})


def test_a_refusal_of_the_drafts_files_says_that_they_are_the_drafts(tiny_model, model_copy):
    for damage in ({"intermediate_size": 8}, {"model_type": "gpt2", "architectures": None}):
        edit_json(model_copy / "config.json", **damage)
        with pytest.raises(HexinferError, match=r"^The draft cannot run\. .*config\.json"):
            LLM(tiny_model, speculative_config={"model": model_copy})


def test_a_draft_with_recurrent_state_is_refused_by_name(tiny_model, tmp_path):
    contract("qwen3_5_text").tiny_model(tmp_path)
    with pytest.raises(HexinferError, match="has recurrent state"):
        plan_model(tiny_model, EngineOptions(speculative_config={"model": tmp_path}))
