"""Prompt lookup changes how many steps an answer takes, and nothing else."""

import random

import pytest

from hexinfer import LLM, EngineOptions, SamplingParams
from hexinfer.domain import HexinferError
from hexinfer.domain.speculation.config import SpeculativeConfig
from hexinfer.domain.speculation.lookup import PromptLookup
from support.models import SMOLLM_135M, random_prompt

ANY_CHANCE = 0.01
# Three tokens, so that every text repeats itself, though never for long.
FEW = {"allowed_token_ids": [5, 6, 7, 257], "max_tokens": 60, "logprobs": 2, "min_tokens": 45}
SETTINGS = [
    SamplingParams(temperature=0, **FEW),
    SamplingParams(temperature=0.4, seed=1, n=2, **FEW),
    SamplingParams(temperature=0.7, top_p=0.8, seed=2, logit_bias={5: 4}, **FEW),
    SamplingParams(temperature=0, **FEW | {"min_tokens": 20, "logit_bias": {257: 100}}),
    SamplingParams(temperature=0, presence_penalty=0.5, **FEW),
    SamplingParams(temperature=0, prompt_logprobs=1, stop=["&&&&"], **FEW | {"min_tokens": 9}),
]


def answers(llm, together):
    prompts = [random_prompt(12, seed, vocabulary=8) for seed in range(len(SETTINGS))]
    if together:
        results = llm.generate(prompts, SETTINGS)
    else:
        results = [llm.generate(*pair)[0] for pair in zip(prompts, SETTINGS, strict=True)]
    return [(result.outputs, result.prompt_logprobs) for result in results]


@pytest.fixture(scope="module")
def plain(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        return answers(llm, together=True)


@pytest.mark.parametrize(
    ("together", "options"),
    [
        (False, {}),
        (False, {"block_size": 1, "max_num_batched_tokens": 4}),
        (True, {"block_size": 4, "max_model_len": 72, "kv_cache_memory_bytes": 150 * 768}),
    ],
)
def test_answers_are_the_same_to_the_bit_greedy_or_sampled(tiny_model, plain, together, options):
    with LLM(tiny_model, device="cpu", speculative_config="ngram", **options) as llm:
        assert answers(llm, together) == plain
        stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens
    assert stats.used_blocks == 0


def test_a_real_model_quotes_its_prompt_in_few_steps():
    text = (
        "The lighthouse keeper climbed the ninety steps each evening, trimmed the wick, wound the "
        "clockwork, and wrote the weather in a green ledger that nobody else had ever opened."
    )
    question = [{"role": "user", "content": f"Repeat this sentence exactly:\n\n{text}"}]
    with LLM(SMOLLM_135M, quantization="w8a8", speculative_config="ngram") as llm:
        [result] = llm.chat(question, SamplingParams(temperature=0, max_tokens=36))
        accepted = llm.engine.stats().accepted_tokens
    assert text[:100] in result.outputs[0].text
    assert accepted > len(result.outputs[0].token_ids) / 2


def draft_of(lookup, most, least_chance):
    draft, chance = [], 1
    while len(draft) < most and (guess := lookup.guess(draft)):
        if (chance := chance * guess[1]) < least_chance:
            break
        draft.append(guess[0])
    return draft


def test_a_draft_continues_the_longest_match():
    tokens = [1, 2, 3, 4, 40, 41, 9, 3, 4, 50, 51, 8, 1, 2, 3, 4]
    assert draft_of(PromptLookup(tokens, SpeculativeConfig()), 2, ANY_CHANCE) == [40, 41]


def test_a_draft_runs_on_into_itself():
    assert draft_of(PromptLookup([7, 8] * 3, SpeculativeConfig()), 5, ANY_CHANCE) == [7, 8, 7, 8, 7]


def test_drafts_lengthen_while_they_are_right():
    tokens = [*range(50), 0, 1]
    lookup, lengths = PromptLookup(tokens, SpeculativeConfig()), []
    while len(tokens) < 80:
        draft = draft_of(lookup, 8, 0.3)
        assert draft == list(range(tokens[-1] + 1, tokens[-1] + 1 + len(draft)))
        tokens += [*draft, draft[-1] + 1]
        lengths.append(len(draft))
    assert lengths == sorted(lengths) and lengths[0] <= 2 and lengths[-1] == 8


def test_a_lookup_that_is_mostly_wrong_stops_drafting():
    tokens, drafted = [], 0
    lookup = PromptLookup(tokens, SpeculativeConfig())
    for token in random.Random(0).choices(range(12), k=2000):
        tokens.append(token)
        drafted += len(draft_of(lookup, 8, 0.3))
    assert drafted < 100


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("NGRAM", (8, 2, 16)),
        ({"model": "[ngram]"}, (8, 2, 16)),
        ('{"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_max": 4}', (5, 2, 4)),
        ({"prompt_lookup_max": 1, "prompt_lookup_min": None}, (8, 1, 1)),
    ],
)
def test_the_option_takes_vllms_form(given, expected):
    read = EngineOptions(speculative_config=given).speculative_config
    assert read.method == "ngram"
    assert (read.num_speculative_tokens, read.prompt_lookup_min, read.prompt_lookup_max) == expected


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ("{", "ngram, mtp, or an object"),
        ({"method": "eagle"}, "ngram"),
        ({"method": "ngram", "model": "draft"}, 'Leave "model" out'),
        ({"method": "eagle3"}, 'needs a "model"'),
        ({"model": "draft", "quantization": "int3"}, "The draft's quantization"),
        ({"num_speculative_tokens": 0}, "num_speculative_tokens"),
        ({"prompt_lookup_min": 5, "prompt_lookup_max": 3}, "Lower it to 3"),
    ],
)
def test_a_bad_option_is_refused(given, said):
    with pytest.raises(HexinferError, match=said):
        EngineOptions(speculative_config=given)
