"""Prompts as embeddings, and ranges that attend both ways, against transformers with that mask."""

import numpy as np
import pytest
import torch

from hexinfer import LLM, SamplingParams
from hexinfer.domain import RequestError
from support.models import random_prompt
from support.prefix_lm import assert_follows_oracle

GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=5, ignore_eos=True)
SMALL_STEPS = {"max_num_batched_tokens": 16, "block_size": 4, "max_model_len": 128}


def embeddings(length, seed=0):
    return torch.randn(length, 96, generator=torch.Generator().manual_seed(seed)) * 0.15


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(tiny_model, request):
    with LLM(tiny_model, device=request.param, enable_prompt_embeds=True, **SMALL_STEPS) as llm:
        yield llm


def test_a_batch_of_every_kind_of_prompt_follows_transformers(llm, tiny_model):
    is_token = [not 10 <= position < 26 for position in range(40)]
    prompts = [
        random_prompt(9),
        {"prompt_embeds": embeddings(37)},
        {"prompt_embeds": embeddings(1).numpy()},
        {"prompt_embeds": embeddings(45, 1), "bidirectional_ranges": [(33, 45), (0, 5), (13, 29)]},
        random_prompt(30, 2) | {"bidirectional_ranges": [[3, 19], [19, 22]]},
        random_prompt(40, 3)
        | {
            "prompt_embeds": embeddings(40, 4),
            "prompt_is_token_ids": is_token,
            "bidirectional_ranges": [(10, 26)],
        },
    ]
    for prompt, result in zip(prompts, llm.generate(prompts, GREEDY), strict=True):
        assert_follows_oracle(tiny_model, prompt, result.outputs[0])


def test_the_prefix_cache_serves_only_what_was_computed_the_same_way(llm, tiny_model):
    rows, ranges = embeddings(30, 5), {"bidirectional_ranges": [(9, 24)]}
    late_change = rows.clone()
    late_change[22] += 0.5
    for prompt, cached in [
        ({"prompt_embeds": rows} | ranges, 0),
        ({"prompt_embeds": rows.clone()} | ranges, 28),
        ({"prompt_embeds": late_change} | ranges, 8),  # the whole range sees the change
        ({"prompt_embeds": rows, "bidirectional_ranges": [(9, 23)]}, 8),
        ({"prompt_embeds": rows}, 8),
        ({"prompt_embeds": rows[:24]} | ranges, 20),  # a hit may end inside a range
        ({"prompt_token_ids": [0] * 30}, 0),
    ]:
        [result] = llm.generate(prompt, GREEDY)
        assert result.num_cached_tokens == cached
        assert_follows_oracle(tiny_model, prompt, result.outputs[0])


def test_a_preempted_prompt_keeps_its_embeddings_and_ranges(tiny_model):
    tight = SMALL_STEPS | {"max_model_len": 40, "kv_cache_memory_bytes": 48 * 768}
    prompts = [
        {"prompt_embeds": embeddings(20, seed), "bidirectional_ranges": [(2, 18)]}
        for seed in range(2)
    ]
    with LLM(tiny_model, enable_prompt_embeds=True, **tight) as llm:
        results = llm.generate(prompts, GREEDY.replace(max_tokens=16))
        assert llm.engine.stats().preemptions
    for prompt, result in zip(prompts, results, strict=True):
        assert_follows_oracle(tiny_model, prompt, result.outputs[0])


IDS = random_prompt(20)


@pytest.mark.parametrize(
    ("prompt", "said"),
    [
        ({"prompt_embeds": torch.zeros(3, 95)}, r"\[3, 95\]. Give \[tokens, 96\]"),
        ({"prompt_embeds": torch.zeros(0, 96)}, "with 1 to 127 tokens"),
        ({"prompt_embeds": torch.zeros(128, 96)}, "maximum context length is 128"),
        ({"prompt_embeds": torch.zeros(3, 96, dtype=torch.int32)}, "floats"),
        ({"prompt_embeds": np.array(["a"])}, "floats"),
        ({"prompt_embeds": "AAAA"}, "floats"),
        ({"prompt_embeds": torch.full((3, 96), torch.nan)}, "not finite"),
        (IDS | {"prompt_embeds": embeddings(20)}, "give both"),
        (IDS | {"prompt_embeds": embeddings(20), "prompt_is_token_ids": [1] * 20}, "booleans"),
        (IDS | {"prompt_embeds": embeddings(3), "prompt_is_token_ids": [True] * 3}, "one of each"),
        (IDS | {"bidirectional_ranges": (2, 5)}, r"list of \[start, end\]"),
        (IDS | {"bidirectional_ranges": [(5, 21)]}, "end of a range"),
        (IDS | {"bidirectional_ranges": [(5, 5)]}, "end of a range"),
        (IDS | {"bidirectional_ranges": [(-1, 5)]}, "start of a range"),
        (IDS | {"bidirectional_ranges": [(1, 6), (5, 9)]}, "overlap"),
        (IDS | {"bidirectional_ranges": [(1, 18)]}, "--max-num-batched-tokens 17"),
    ],
)
def test_a_bad_prompt_is_refused_with_the_cure(llm, prompt, said):
    with pytest.raises(RequestError, match=said):
        llm.generate(prompt, GREEDY)


def test_neither_can_be_scored(llm):
    for prompt in ({"prompt_embeds": embeddings(3)}, IDS | {"bidirectional_ranges": [(0, 2)]}):
        with pytest.raises(RequestError, match="Leave out prompt_logprobs"):
            llm.generate(prompt, SamplingParams(prompt_logprobs=0))


def test_both_need_the_option(tiny_model):
    with LLM(tiny_model) as llm:
        for prompt in ({"prompt_embeds": embeddings(3)}, IDS | {"bidirectional_ranges": [(0, 2)]}):
            with pytest.raises(RequestError, match="--enable-prompt-embeds"):
                llm.generate(prompt)
