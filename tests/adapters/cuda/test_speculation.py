"""Draft models and heads, inside graphs and on a device that runs ahead."""

import pytest

from hexinfer import LLM, SamplingParams
from support.drafting_devices import METHODS, assert_drafts
from support.models import random_prompt
from support.speculators import ALWAYS, save_eagle3


@pytest.mark.parametrize("method", METHODS)
def test_drafts_follow_transformers_with_graphs_on(tiny_model, tmp_path, method):
    plan = assert_drafts(method, tiny_model, tmp_path, tokens=24, device="cuda")
    assert plan.graphs and plan.draft.graphs


def test_a_float32_head_drafts_for_a_bfloat16_model(tiny_model, tmp_path):
    config = ALWAYS | {"model": save_eagle3(tmp_path, tiny_model), "prompt_lookup_min": 64}
    options = {"dtype": "bfloat16", "max_num_seqs": 8, "max_num_batched_tokens": 16}
    with LLM(tiny_model, device="cuda", speculative_config=config, **options) as llm:
        params = SamplingParams(max_tokens=30, seed=0, allowed_token_ids=[5, 6])
        [result] = llm.generate(random_prompt(20), params)
        assert len(result.outputs[0].token_ids) == 30 and llm.engine.stats().accepted_tokens
