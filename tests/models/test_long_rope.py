"""LongRoPE goes by each sequence's own length, as in transformers, whatever else is cached."""

import pytest

from hexinfer import LLM, SamplingParams
from support.families import SETTINGS, contract
from support.models import random_prompt

SWITCH = SETTINGS["phi3"]["original_max_position_embeddings"]


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    model = contract("phi3").tiny_model(folder)
    return model, model.save(folder)


def assert_each_token_follows(model, result):
    tokens, answer = list(result.prompt_token_ids), result.outputs[0]
    for token, step in zip(answer.token_ids, answer.logprobs, strict=True):
        assert step[token].logprob == pytest.approx(
            model.logprobs(tokens)[-1, token].item(), abs=1e-3
        )
        tokens.append(token)


@pytest.mark.parametrize("options", [{}, {"speculative_config": "ngram"}], ids=str)
def test_a_sequence_that_grows_past_the_switch_is_computed_again(phi, options):
    model, folder = phi
    # The bias makes it repeat itself, so that drafts are made on both sides of the switch.
    params = SamplingParams(temperature=0, max_tokens=14, logprobs=0, logit_bias={7: 50})
    prompts = [random_prompt(length) for length in (3, SWITCH - 9, SWITCH, SWITCH + 1)]
    with LLM(folder, block_size=4, **options) as llm:
        results = llm.generate(prompts, params, use_tqdm=False)
        assert bool(llm.engine.stats().accepted_tokens) == bool(options)
    for result in results:
        assert_each_token_follows(model, result)


def test_short_and_long_sequences_share_only_their_own_prefixes(phi):
    (model, folder), ids = phi, random_prompt(2 * SWITCH)["prompt_token_ids"]
    params = SamplingParams(temperature=0, max_tokens=2, logprobs=0)
    with LLM(folder, block_size=4) as llm:
        for length, cached in ((18, 0), (40, 0), (20, 16), (48, 40)):
            [result] = llm.generate({"prompt_token_ids": ids[:length]}, params)
            assert result.num_cached_tokens == cached
            assert_each_token_follows(model, result)
