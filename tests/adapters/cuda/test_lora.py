"""Adapters inside graphs, with steps that run ahead while slots are refilled."""

import pytest

from hexinfer import LLM
from support.lora import GREEDY, check_mixed_batch, save_adapter
from support.models import random_prompt

SMALL = {"device": "cuda", "max_num_seqs": 48, "max_model_len": 256}


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        (range(1, 13), {"max_num_batched_tokens": 48}),
        (range(1, 9), {"speculative_config": "ngram"}),
        (range(20, 240, 9), {}),  # steps of every tile's size
    ],
    ids=["graphs", "drafts", "prompts"],
)
def test_a_mixed_batch_gives_each_merged_model(tiny_model, tmp_path, lengths, options):
    prompts = [random_prompt(length, seed=length) for length in lengths]
    plan = check_mixed_batch(tiny_model, tmp_path, prompts, **SMALL | options)
    assert plan.graphs and plan.decisions["reference_ops"].value == "none"


@pytest.mark.parametrize("quantization", [None, "w8a8", "w4a8", "fp8"])
def test_an_adapter_over_other_formats_stays_near_float32(tiny_model, tmp_path, quantization):
    adapter, scores = save_adapter(tmp_path / "a", tiny_model, rank=16), []
    params = GREEDY.replace(max_tokens=1, prompt_logprobs=0)
    for options in ({}, {"dtype": "bfloat16", "quantization": quantization}):
        with LLM(tiny_model, enable_lora=True, **SMALL | options) as llm:
            scores += [
                [next(iter(each.values())).logprob for each in result.prompt_logprobs[1:]]
                for result in llm.generate(
                    [random_prompt(100)] * 2, params, lora_request=[adapter, None]
                )
            ]
    exact, base, found, _ = scores
    error, effect = (sum(abs(a - b) for a, b in zip(x, exact, strict=True)) for x in (found, base))
    assert error < 0.5 * effect
