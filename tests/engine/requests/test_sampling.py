import copy
import json
import math
import pickle
import struct
from collections import Counter

import attrs
import numpy as np
import pytest
import torch

from hexinfer import LLM, SamplingParams
from hexinfer.domain.requests.outputs import CompletionOutput, Logprob, PackedLogprobs
from hexinfer.engine.requests.draws import Draws
from support.models import TINY_VOCABULARY, edit_json, oracle_logprobs, random_prompt

PROMPT = random_prompt(20)
KNOWN, END = 258, 257


@pytest.fixture(scope="module", params=["cpu", "reference"])
def llm(request, tiny_model):
    return LLM(tiny_model, device=request.param, seed=0)


def tokens(llm, **settings):
    (result,) = llm.generate(PROMPT, SamplingParams(**settings))
    return result.outputs[0].token_ids


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.3},
        {"temperature": 2.0, "top_k": 20, "top_p": 0.6},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(llm, tiny_model, settings):
    import transformers

    scores = oracle_logprobs(tiny_model, PROMPT["prompt_token_ids"])[-1:, :KNOWN]
    warpers = {"temperature": "Temperature", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP"}
    for name, value in settings.items():
        scores = getattr(transformers, f"{warpers[name]}LogitsWarper")(value)(None, scores)
    draws = 1000
    (result,) = llm.generate(PROMPT, SamplingParams(n=draws, max_tokens=1, seed=0, **settings))
    counts = Counter(answer.token_ids[0] for answer in result.outputs)
    for token, chance in enumerate(scores[0].softmax(0).tolist()):
        spread = math.sqrt(draws * chance * (1 - chance))
        assert abs(counts[token] - draws * chance) <= 4 * spread + 2 * (chance > 0)


def test_penalties_and_bias_shift_the_logits_as_defined(llm, tiny_model):
    from transformers import AutoModelForCausalLM

    penalties = {"repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    found = tokens(
        llm, temperature=0, max_tokens=30, ignore_eos=True, logit_bias={7: 3.0}, **penalties
    )
    prompt = PROMPT["prompt_token_ids"]
    with torch.no_grad():
        rows = AutoModelForCausalLM.from_pretrained(tiny_model)(
            torch.tensor([prompt + found])
        ).logits[0]
    for step, token in enumerate(found):
        logits = rows[len(prompt) - 1 + step, :KNOWN].clone()
        for seen in {*prompt, *found[:step]}:
            logits[seen] *= 1 / 1.3 if logits[seen] > 0 else 1.3
        for seen, count in Counter(found[:step]).items():
            logits[seen] += 1.5 - 0.4 * count
        logits[7] += 3
        assert token == logits.argmax()
    assert max(Counter(found).values()) > 1


def test_many_penalised_sequences_get_their_solo_answers(llm):
    # Together their edits outgrow the buffer, so the head runs in slices.
    prompts = [random_prompt(150, seed) for seed in range(6)]
    params = SamplingParams(temperature=0, max_tokens=4, repetition_penalty=2.0)
    together = [result.outputs[0].token_ids for result in llm.generate(prompts, params)]
    assert together == [llm.generate(prompt, params)[0].outputs[0].token_ids for prompt in prompts]


def test_a_seed_fixes_the_answer_and_its_n_answers_differ(llm):
    seeded = SamplingParams(seed=5, n=3, ignore_eos=True)
    first, _, again = llm.generate([PROMPT] * 3, [seeded, SamplingParams(), seeded])
    assert first.outputs == again.outputs
    assert [answer.index for answer in first.outputs] == [0, 1, 2]
    assert len({tuple(answer.token_ids) for answer in first.outputs}) == 3
    assert tokens(llm, seed=6) != tokens(llm, seed=5)
    assert tokens(llm) != tokens(llm)


def test_the_engines_seed_fixes_requests_that_have_none(tiny_model):
    first, second, other = (tokens(LLM(tiny_model, device="cpu", seed=seed)) for seed in (1, 1, 2))
    assert first == second != other


def test_a_padding_id_is_never_sampled(llm):
    favoured = dict.fromkeys(range(KNOWN, TINY_VOCABULARY), 100)
    for temperature in (0, 5):
        assert max(tokens(llm, temperature=temperature, logit_bias=favoured, max_tokens=50)) < KNOWN


def test_logprobs_hold_the_chosen_token_then_the_likeliest(llm, tiny_model):
    params = SamplingParams(temperature=3, seed=0, logprobs=4, max_tokens=6, ignore_eos=True)
    answer = llm.generate(PROMPT, params)[0].outputs[0]
    rows = oracle_logprobs(tiny_model, PROMPT["prompt_token_ids"] + answer.token_ids)[19:-1, :KNOWN]
    for token, step, row in zip(answer.token_ids, answer.logprobs, rows, strict=True):
        order = row.argsort(descending=True).tolist()
        assert list(step) == list(dict.fromkeys([token, *order[:4]]))
        assert [entry.rank for entry in step.values()] == [order.index(t) + 1 for t in step]
    chosen = rows[range(6), answer.token_ids].sum().item()
    assert answer.cumulative_logprob == pytest.approx(chosen, abs=1e-3)


def test_prompt_logprobs_are_whole_even_when_the_prompt_is_cached(llm):
    prompt, params = random_prompt(90, 3), SamplingParams(prompt_logprobs=1, max_tokens=1, n=2)
    first, second = (llm.generate(prompt, params)[0].prompt_logprobs for _ in range(2))
    assert len(first) == 90
    assert first == second
    assert llm.generate(random_prompt(1), params)[0].prompt_logprobs == [None]


def test_min_tokens_holds_off_the_end_and_ignore_eos_passes_it(llm):
    eager = {"temperature": 0, "logit_bias": {END: 100}, "max_tokens": 6}
    assert tokens(llm, **eager) == [END]
    assert tokens(llm, **eager, min_tokens=3).index(END) == 3
    assert tokens(llm, **eager, ignore_eos=True) == [END] * 6


def test_a_stop_token_ends_the_answer_and_is_named(llm):
    params = SamplingParams(temperature=0, logit_bias={40: 100}, stop_token_ids=[40])
    answer = llm.generate(PROMPT, params)[0].outputs[0]
    assert (answer.token_ids, answer.text) == ([40], "")
    assert (answer.finish_reason, answer.stop_reason) == ("stop", 40)


def test_the_generation_config_gives_every_end_token_and_the_default_settings(model_copy):
    edit_json(model_copy / "generation_config.json", eos_token_id=[5, 9], temperature=0.6, top_k=20)
    llm = LLM(model_copy, device="cpu")
    for end in (5, 9, END):
        assert tokens(llm, logit_bias={end: 100}) == [end]
    assert llm.engine.default_params == SamplingParams(temperature=0.6, top_k=20)


def test_an_answer_ends_where_the_context_does(tiny_model):
    llm = LLM(tiny_model, device="cpu", max_model_len=25)
    answer = llm.generate(PROMPT, SamplingParams(max_tokens=None, ignore_eos=True))[0].outputs[0]
    assert (len(answer.token_ids), answer.finish_reason) == (5, "length")


@pytest.mark.parametrize(
    ("seed", "released"),
    [
        (0, [10181379, 649331, 14302190, 10382649]),
        (-1, [9830681, 12892072, 16507824, 12525484]),
        (9223372036854775808, [14093206, 2717026, 4821090, 13843578]),
    ],
)
def test_a_seed_keeps_its_draws(seed, released):
    draws = Draws(seed, 3)
    assert [draws[at] * 2**24 for at in (40, 167, 168, 7)] == released


def test_draws_are_uniform_and_differ_by_seed_choice_and_position():
    answers = [Draws(seed, choice) for seed in range(20) for choice in range(20)]
    draws = [answer[at] for answer in answers for at in range(50)]
    counts, _ = np.histogram(draws, bins=10, range=(0, 1))
    assert len(set(draws)) > 0.99 * len(draws)
    assert np.abs(counts - 2000).max() < 4 * 2000**0.5


def test_a_positions_logprobs_read_and_pickle_as_a_dict_does():
    position = PackedLogprobs(struct.pack("i" + "if" * 4, 2, 7, -2, 4, -1, 7, -2, 9, -3), str)
    expected = {7: Logprob(-2, 2, "7"), 4: Logprob(-1, 1, "4"), 9: Logprob(-3, 3, "9")}
    assert position == expected == pickle.loads(pickle.dumps(position))
    assert [*position] == [7, 4, 9] and len(position) == 3 and position.get(5) is None
    plain = attrs.asdict(copy.deepcopy(CompletionOutput(0, logprobs=[position])))
    assert json.loads(json.dumps(plain))["logprobs"][0]["4"] == attrs.asdict(expected[4])
