"""One legal request takes bounded memory and time, and its work ends when its client leaves."""

import contextlib
import json
import threading

import pytest

from hexinfer import EngineOptions
from hexinfer.engine import AsyncEngine
from hexinfer.server.http import bodies
from hexinfer.server.http.client import Client
from hexinfer.server.openai import logprobs
from hexinfer.server.streaming import GenerationResponse
from hexinfer.wiring import build_engine
from support.server import PATIENCE, events, hosting, router_app, tiny_app, wait_until

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 80_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def engine(long_model):
    options = EngineOptions(device="cpu", threads=1, kv_cache_memory_bytes="64MiB", max_num_seqs=16)
    with contextlib.closing(AsyncEngine(build_engine(long_model, options))) as engine:
        yield engine


@pytest.fixture(scope="module")
def served(engine):
    with hosting(tiny_app(engine)) as server:
        yield server


@pytest.fixture(scope="module")
def router(served):
    with hosting(router_app([served], [served])) as router:
        yield router


def record(monkeypatch, owner, name, note=lambda *arguments: arguments):
    """A list that gets a note of each call."""
    calls, original = [], getattr(owner, name)

    def recording(*arguments, **keywords):
        calls.append(note(*arguments))
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, recording)
    return calls


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_two_million_prompts_are_refused_before_they_are_parsed(
    served, router, monkeypatch, encoding
):
    count = 2_000_000 if encoding == "utf-8" else 1_000_000
    body = ('{"prompt":[' + "[1]," * count + "[1]]}").encode(encoding)
    parsed = record(monkeypatch, bodies.json, "loads")
    for server in (served, router):
        status, text = server.ask(TEXT, body)
        assert status == 400 and "over 262144 JSON items" in text
    assert not parsed


def test_brackets_in_text_are_no_json_items(served):
    assert served.ask(TEXT, {"prompt": "a", "user": '\\"[{:' * 100_000 + "\\"})[0] == 200


@pytest.mark.parametrize(
    ("path", "fields"), [("/tokenize", {}), (TEXT, {"truncate_prompt_tokens": 100})]
)
def test_a_text_past_the_limit_is_never_tokenised_whole(served, engine, monkeypatch, path, fields):
    lengths = record(monkeypatch, engine.engine.tokenizer, "encode", len)
    status, text = served.ask(path, {"prompt": "word " * 1_600_000, **fields})
    assert status == 400 and "over 1048576 tokens" in text
    assert max(lengths) <= 1 << 15 and sum(lengths) < 1_100_000


@pytest.mark.parametrize("stream", [False, True])
def test_scores_are_written_as_they_are_read_and_no_further(served, monkeypatch, stream):
    written = record(monkeypatch, logprobs, "_fields", lambda score: None)
    ended, stop = threading.Event(), GenerationResponse.__call__

    async def noting_the_end(*arguments):
        await stop(*arguments)
        ended.set()

    monkeypatch.setattr(GenerationResponse, "__call__", noting_the_end)
    body = {"prompt": [1] * 1000, "prompt_logprobs": 20, "n": 128, "max_tokens": 1}
    sent = served.send(TEXT, body | {"stream": stream}, window=1 << 16)
    with contextlib.closing(sent), sent.getresponse() as response:
        assert b"decoded_token" in response.read(1 << 12)
    assert ended.wait(PATIENCE)
    assert len(written) < 1000 * 20 * 128 / 10
    wait_until(served.is_idle)


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_of_many_chunks_is_whole_through_the_router(served, router, library, stream):
    prompt = list(range(250)) * 2
    body = {"prompt": prompt, "prompt_logprobs": 20, "n": 2, "max_tokens": 1, "stream": stream}
    status, text = router.ask(TEXT, body)
    assert status == 200 and len(text) > 1 << 20
    choices = [
        c for each in (events(text) if stream else [json.loads(text)]) for c in each["choices"]
    ]
    params = library.engine.default_params.replace(prompt_logprobs=20)
    [expected] = library.generate({"prompt_token_ids": prompt}, params)
    assert len(choices) == 2
    for choice in choices:
        for got, step in zip(
            choice["prompt_logprobs"][1:], expected.prompt_logprobs[1:], strict=True
        ):
            assert {int(t): s["logprob"] for t, s in got.items()} == {
                t: s.logprob for t, s in step.items()
            }


def test_only_what_waits_unsent_counts_against_the_buffer(engine):
    body = ENDLESS | {"n": 16, "logprobs": 20}
    with hosting(tiny_app(engine, max_buffered_tokens=20_000)) as server:
        status, text = server.ask(TEXT, body)
        assert status == 400 and "Stream the response" in text
        paced = body | {"n": 1, "max_tokens": 1100, "stream": True}
        assert len(events(server.ask(TEXT, paced)[1])) == 1100
        with contextlib.closing(server.send(TEXT, body | {"stream": True}, window=1 << 16)) as slow:
            response = slow.getresponse()
            wait_until(lambda: server.metric("vllm:request_success_total", "error") == 32)
            wait_until(server.is_idle)
            assert "Read the stream" in events(response.read().decode())[-1]["error"]["message"]


def test_prompts_are_no_longer_prepared_once_their_client_has_left(served, engine, monkeypatch):
    clients = record(monkeypatch, Client, "check_present", lambda client: client)
    prepared, prepare = [], engine.engine.prepare

    def outlasting_its_client(*arguments, **keywords):
        prepared.append(prepare(*arguments, **keywords))
        assert clients[0]._gone.wait(PATIENCE)
        return prepared[-1]

    monkeypatch.setattr(engine.engine, "prepare", outlasting_its_client)
    with contextlib.closing(served.send(TEXT, {"prompt": ["a"] * 100})):
        wait_until(lambda: prepared)
    wait_until(lambda: len(clients) > 1)
    assert served.ask("/health")[0] == 200 and len(prepared) == 1


@pytest.mark.parametrize("many", [{"n": 128}, {"prompt": ["a"] * 1024}], ids=["n", "prompts"])
def test_a_request_that_fills_the_batch_makes_room_for_another(served, many):
    with contextlib.closing(served.send(TEXT, ENDLESS | many)):
        wait_until(lambda: served.metric("vllm:num_requests_running") == 16)
        before = served.metric("vllm:request_success_total", "length")
        assert served.ask(TEXT, ENDLESS | {"max_tokens": 3})[0] == 200
        assert served.metric("vllm:request_success_total", "length") == before + 1
    wait_until(served.is_idle)
