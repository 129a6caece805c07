"""A model with recurrent state never rereads a conversation, whichever way it comes in."""

import contextlib

import pytest

from hexinfer import LLM, SamplingParams
from support.actor import Actor
from support.hybrid import save_hybrid_model
from support.logits import Ventriloquist
from support.server import hosting, tiny_app

BLOCK = 16
ANSWER = "That is a fair question, and I agree."
THOUGHT = "<think>Let me see whether it is.</think>"
OPTIONS = {"threads": 1, "kv_cache_memory_bytes": "16MiB"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("hybrid"), context=8192)


@pytest.fixture(scope="module")
def served(model):
    with contextlib.closing(Actor(model)) as actor, hosting(tiny_app(actor.engine)) as server:
        yield actor, server


def chat(client, system, messages):
    history = [{"role": "system", "content": system}, *messages]
    usage = client.chat.completions.create(model="tiny", messages=history).usage
    return usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def responses(client, system, messages):
    usage = client.responses.create(model="tiny", instructions=system, input=messages).usage
    return usage.input_tokens, usage.input_tokens_details.cached_tokens


def anthropic(client, system, messages):
    body = {"model": "tiny", "system": system, "messages": messages, "max_tokens": 99}
    usage = client.messages.create(**body).usage
    return usage.input_tokens + usage.cache_read_input_tokens, usage.cache_read_input_tokens


def check_reuse(ask, name, turns):
    """`ask` makes the model say a text, and returns the prompt's tokens and the cached ones.

    A token is a byte, and the template puts 8 before the system prompt.
    """
    system, messages, known = f"{name}, be brief. ".ljust(4000, "."), [], 0
    for turn in range(turns):
        messages.append({"role": "user", "content": f"Is {turn} a number?"})
        thinks = turn % 5 == 3
        prompt, cached = ask(system, messages, THOUGHT * thinks + ANSWER)
        assert known - BLOCK < cached <= known
        messages.append({"role": "assistant", "content": ANSWER})
        known = prompt + (0 if thinks else len(ANSWER))

    _, cached = ask(system, [{"role": "user", "content": "Hello. " * 20}], "Hi.")
    assert cached > 8 + 4000 - BLOCK
    for edit in (1000, 2551, 3999):
        _, cached = ask(f"{system[:edit]}!{system[edit + 1 :]}"[: edit + 9], messages[:1], "No.")
        assert 8 + edit - 512 < cached <= 8 + edit
    middle = turns // 2 * 2
    before, _ = ask(system, messages[: middle - 1], "Yes.")
    messages[middle] = {"role": "user", "content": "Is that so?"}
    _, cached = ask(system, messages[: middle + 3], "It is.")
    assert cached > before


@pytest.mark.parametrize("api", [chat, responses, anthropic])
def test_each_api_computes_only_what_is_new(served, api):
    actor, server = served

    def ask(system, messages, answer):
        actor.will_say(answer)
        return api(client, system, messages)

    with server.anthropic() if api is anthropic else server.client() as client:
        check_reuse(ask, api.__name__, turns=5)


def test_and_so_does_the_library(model):
    speaker = Ventriloquist()

    def ask(system, messages, answer):
        speaker.script = llm.engine.tokenizer.encode(f"{answer}</s>", add_special_tokens=False)
        history = [{"role": "system", "content": system}, *messages]
        [result] = llm.chat(history, SamplingParams(max_tokens=99), use_tqdm=False)
        return len(result.prompt_token_ids), result.num_cached_tokens

    with LLM(model, adapters=[speaker], **OPTIONS) as llm:
        check_reuse(ask, "library", turns=20)
