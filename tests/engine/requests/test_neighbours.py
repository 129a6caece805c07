"""What one prompt, or one call, may do to the others."""

import pickle
import signal

import pytest

from hexinfer import LLM, RequestError, SamplingParams
from hexinfer.domain.requests.context import ContextLengthError
from hexinfer.engine.requests.bad_words import BadWords
from hexinfer.engine.requests.vocabulary import Vocabulary
from support.models import random_prompt, save_tiny_model

SMALL = {"device": "cpu", "threads": 1, "kv_cache_memory_bytes": "16MiB"}
GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **SMALL, max_num_seqs=8, enable_prompt_embeds=True) as llm:
        yield llm


@pytest.mark.parametrize(
    "prompt",
    [
        {"prompt": "A text that is longer than two blocks of the cache"},
        random_prompt(40),
        random_prompt(40, seed=1) | {"bidirectional_ranges": [[0, 20]]},
    ],
)
def test_a_salt_keeps_the_cache_apart_and_changes_no_answer(llm, prompt):
    salts = (None, "a", "b", None, "a", "b")
    results = [llm.generate(prompt | {"cache_salt": salt}, GREEDY)[0] for salt in salts]
    assert [result.num_cached_tokens >= 32 for result in results[3:]] == [True] * 3
    assert [result.num_cached_tokens for result in results[:3]] == [0] * 3
    assert all(result.outputs == results[0].outputs for result in results)


def test_a_chat_takes_a_salt(llm):
    messages = [{"role": "user", "content": "A question of some length"}]
    results = [llm.chat(messages, GREEDY, cache_salt=salt)[0] for salt in "aba"]
    assert [result.num_cached_tokens for result in results] == [0, 0, 32]


@pytest.mark.parametrize(
    "prompt", [{"prompt": "a", "cache_salt": b"pepper"}, {"cache_salt": "pepper", "text": "a"}]
)
def test_a_refusal_does_not_quote_the_salt(llm, prompt):
    with pytest.raises(RequestError) as refusal:
        llm.generate(prompt)
    assert "pepper" not in str(refusal.value)


@pytest.mark.parametrize(("bad", "kind"), [("", RequestError), ("a" * 600, ContextLengthError)])
def test_a_bad_prompt_is_refused_by_its_index_before_any_is_run(llm, bad, kind):
    prompts, before = ["a"] * 1000, llm.engine.stats().prefix_queries
    prompts[617] = bad
    with pytest.raises(kind, match=r"^Prompt 617: ") as refusal:
        llm.generate(prompts, GREEDY)
    assert refusal.value.index == pickle.loads(pickle.dumps(refusal.value)).index == 617
    with pytest.raises(RequestError, match=r"^Prompt 1: "):
        llm.chat([[{"role": "user", "content": "a"}], [{"role": "user"}]])
    assert llm.engine.stats().prefix_queries == before


def test_ctrl_c_keeps_the_finished_results(llm, monkeypatch):
    prompts, step = [f"Prompt {number}" for number in range(1000)], llm.engine.step

    def interrupted():
        if llm.engine.unfinished <= 500:
            signal.raise_signal(signal.SIGINT)
        return step()

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt) as interrupt:
        patch.setattr(llm.engine, "step", interrupted)
        llm.generate(prompts, GREEDY, use_tqdm=False)
    kept, whole = interrupt.value.outputs, llm.generate(prompts, GREEDY, use_tqdm=False)
    assert interrupt.type is KeyboardInterrupt and kept[504:] == [None] * 496
    assert [each.outputs for each in kept[:504]] == [each.outputs for each in whole[:504]]


@pytest.mark.parametrize("n", [1, 2, 128])
def test_a_short_request_behind_a_long_one_has_its_first_token_in_the_next_step(tmp_path, n):
    with LLM(save_tiny_model(tmp_path, max_position_embeddings=8192), **SMALL) as llm:
        engine = llm.engine
        engine.add(engine.prepare(random_prompt(8000), GREEDY.replace(n=n)))
        engine.step()
        short = engine.add(engine.prepare(random_prompt(10, seed=1), GREEDY))
        assert [delta.request_id for delta in engine.step()] == [short]


def test_answers_that_gave_up_their_places_are_unchanged(llm):
    engine, many = llm.engine, SamplingParams(n=12, seed=1, max_tokens=20, repetition_penalty=1.2)
    [alone], before = llm.generate("Many", many), engine.stats().preemptions
    stream, tokens = llm.stream("Many", many), [[] for _ in range(12)]
    first = next(stream)
    llm.generate("Few", GREEDY.replace(n=6))
    assert engine.stats().preemptions > before and engine.unfinished == 1
    for delta in (first, *stream):
        tokens[delta.index] += delta.token_ids
    assert tokens == [each.token_ids for each in alone.outputs]


def test_bad_words_are_indexed_once_for_a_call_and_cost_a_token_little(llm, monkeypatch):
    built, searched = [], []
    build, search = BadWords.__init__, Vocabulary.starting_with
    monkeypatch.setattr(BadWords, "__init__", lambda *given: built.append(build(*given)))
    monkeypatch.setattr(
        Vocabulary, "starting_with", lambda own, texts: searched.append(texts) or search(own, texts)
    )
    words = ["a" * 250 + str(number) for number in range(128)]
    letter = llm.engine.tokenizer.encode("a", add_special_tokens=False)
    params = GREEDY.replace(bad_words=words, allowed_token_ids=letter, max_tokens=255)
    assert [each.outputs[0].text for each in llm.generate(["x", "y"], params)] == ["a" * 255] * 2
    assert len(built) == 1 and max(map(len, searched)) == 10
