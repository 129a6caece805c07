"""Prompt embeddings and prompt lookup, with graphs and with steps that run ahead."""

import torch

from hexinfer import LLM, SamplingParams
from support.models import random_prompt
from support.prefix_lm import assert_follows_oracle

SMALL = {"device": "cuda", "max_num_seqs": 8, "max_num_batched_tokens": 16, "max_model_len": 128}


def test_embeddings_with_ranges_follow_transformers_given_that_mask(tiny_model):
    rows = torch.randn(33, 96, generator=torch.Generator().manual_seed(0)) * 0.15
    prompts = [
        {"prompt_embeds": rows, "bidirectional_ranges": [(1, 6), (9, 25)]},
        {"prompt_embeds": rows[:1]},
        random_prompt(20) | {"bidirectional_ranges": [(4, 20)]},
    ]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=3, ignore_eos=True)
    with LLM(tiny_model, enable_prompt_embeds=True, **SMALL) as llm:
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            assert_follows_oracle(tiny_model, prompt, result.outputs[0])


def test_guessed_tokens_are_scored_as_transformers_scores_them(tiny_model):
    prompts = [random_prompt(9, seed) for seed in range(2)]
    params = SamplingParams(temperature=0, max_tokens=60, logprobs=0, allowed_token_ids=[5, 6])
    with LLM(tiny_model, speculative_config="ngram", **SMALL) as llm:
        for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
            assert_follows_oracle(tiny_model, prompt, result.outputs[0])
        assert llm.engine.stats().accepted_tokens
