"""`hexinfer route` in front of real servers. Their lease is too long to hide a leak."""

import contextlib
import json
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hexinfer import HexinferError
from hexinfer.domain import CachePlane, CacheSpec, DType, Layout
from hexinfer.domain.kv_transfer.plan import Side
from support.bare_caches import decoding
from support.fleet import FLAGS, Fleet, total
from support.models import random_prompt
from support.server import events, reserved_port, starting, wait_until

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
TOOL = {"name": "f", "parameters": {"type": "object", "properties": {"a": {"enum": [1, 2]}}}}


@pytest.fixture(scope="module")
def started(long_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("triggers")
    with contextlib.ExitStack() as stack:
        yield Fleet(long_model, lambda number: folder / str(number), stack)


@pytest.fixture
def fleet(started):
    started.mend()
    yield started
    for server in (*alive(started.servers), started.router):
        assert "Traceback" not in server.log
    wait_until(lambda: all(server.is_idle() for server in alive(started.servers)))


def alive(servers):
    return [server for server in servers if server.process.poll() is None]


def answer(server, path, body):
    status, text = server.ask(path, body)
    assert status == 200, text
    return events(text) if body.get("stream") else json.loads(text)


def choices(server, path, body):
    whole = answer(server, path, body)
    found = [c for each in (whole if body.get("stream") else [whole]) for c in each["choices"]]
    for choice in found:
        for call in choice.get("message", {}).get("tool_calls", ()):
            del call["id"]
    return sorted(found, key=lambda choice: choice["index"])


def tokens(length, seed):
    return {"prompt": random_prompt(length, seed)["prompt_token_ids"], **GREEDY}


def said(text):
    return {"messages": [{"role": "user", "content": text}]}


@pytest.mark.parametrize(
    ("path", "body", "transfers"),
    [
        (TEXT, {"prompt": "One, two, three and four", "n": 3, "seed": 1, "logprobs": 2}, 1),
        (TEXT, {"prompt": ["Several prompts", "in one request"], "min_tokens": 4, **GREEDY}, 2),
        (TEXT, {"prompt": "An echo, scored", "echo": True, "logprobs": 1, **GREEDY}, 0),
        (TEXT, {"prompt": "A plain echo", "echo": True, "stream": True, **GREEDY}, 1),
        (TEXT, {"prompt": "Cut to fit", "truncate_prompt_tokens": -1, **GREEDY}, 0),
        (TEXT, {"prompt": "\u4e2d\u6587 \U0001f600", **GREEDY}, 1),
        (CHAT, {**said("Scored"), "prompt_logprobs": 1, **GREEDY}, 0),
        (CHAT, {**said("Streamed"), "stream": True, "n": 2, "seed": 2, "max_tokens": 9}, 1),
        (CHAT, {**said("Ranked"), "logprobs": True, "top_logprobs": 2, **GREEDY}, 1),
        (
            CHAT,
            {**said("Call"), "tools": [{"function": TOOL}], "tool_choice": "required", "seed": 3}
            | {"max_completion_tokens": 40},
            1,
        ),
    ],
)
def test_the_answer_is_one_engines(fleet, path, body, transfers):
    before = total(fleet.decodes, "kv_transfers_total")
    assert choices(fleet.router, path, body) == choices(fleet.prefills[0], path, body)
    assert total(fleet.decodes, "kv_transfers_total") - before == transfers


def test_a_crowd_is_spread_over_every_server(fleet):
    bodies = [tokens(40 + n, seed=100 + n) for n in range(16)]
    before = [total([server], "kv_transfers_total") for server in fleet.servers]
    with ThreadPoolExecutor(8) as pool:
        answers = list(pool.map(lambda body: answer(fleet.router, TEXT, body), bodies))
    for body, routed in zip(bodies, answers, strict=True):
        assert routed["choices"] == choices(fleet.prefills[0], TEXT, body)
        assert routed["usage"]["prompt_tokens_details"]["cached_tokens"] == len(body["prompt"]) - 1
        assert "kv_transfer_params" not in routed
    for server, count in zip(fleet.servers, before, strict=True):
        assert total([server], "kv_transfers_total") > count


def test_keys_errors_and_the_other_routes_pass_through(fleet):
    for path, body, settings in (
        (TEXT, tokens(5, 0), {"headers": {"Authorization": "Bearer wrong"}}),
        (TEXT, tokens(20, 0) | {"max_tokens": 10**6}, {}),  # only the decode server objects
        (TEXT, tokens(5, 0) | {"model": "other"}, {}),
        (TEXT, b"{", {}),
        ("/tokenize", {"prompt": "abc"}, {}),
        ("/v1/models/other.name", None, {}),
    ):
        routed, direct = (s.ask(path, body, **settings) for s in (fleet.router, fleet.decodes[0]))
        assert routed == direct
    with fleet.router.client() as client:
        assert [model.id for model in client.models.list()] == ["tiny"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_the_router_stops_its_decode(fleet, stream):
    before = total(fleet.decodes, "generation_tokens_total")
    body = tokens(30, 7) | {"max_tokens": 32_000, "stream": stream}
    with contextlib.closing(fleet.router.send(TEXT, body)):
        wait_until(lambda: total(fleet.decodes, "generation_tokens_total") > before)
    wait_until(lambda: all(server.is_idle() for server in fleet.decodes))
    assert total(fleet.decodes, "generation_tokens_total") - before < 32_000


def test_vllms_flow_works_by_hand_and_an_address_in_it_is_never_called(fleet):
    prefill, decode, body = fleet.prefills[0], fleet.decodes[0], tokens(40, 8)
    asking = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
    held = answer(prefill, TEXT, body | {"max_tokens": 1, "kv_transfer_params": asking})
    with socket.create_server(("127.0.0.1", 0)) as trap:
        host, port = trap.getsockname()
        params = held["kv_transfer_params"] | {"remote_host": host, "remote_port": port}
        stranger = params | {"remote_engine_id": "0" * 32}
        for sent, offered, cached in ((tokens(40, 9), stranger, 0), (body, params, 39)):
            got = answer(decode, TEXT, sent | {"kv_transfer_params": offered})
            assert got["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        trap.setblocking(False)
        with pytest.raises(BlockingIOError):
            trap.accept()
    for server, sent, cause in (
        (prefill, {"kv_transfer_params": params}, "--kv-role decode"),
        (decode, {"kv_transfer_params": asking}, "--kv-role prefill"),
        (prefill, {"kv_transfer_params": asking, "stream": True}, "cannot stream"),
        (prefill, {"kv_transfer_params": asking, "prompt": [[1] * 500] * 100}, "blocks at once"),
        (decode, {"kv_transfer_params": params | {"remote_request_id": "x"}}, "hexadecimal"),
    ):
        status, text = server.ask(TEXT, body | sent)
        assert status == 400 and cause in text


def cached(server, body, key):
    status, text = server.ask(TEXT, body, headers={"Authorization": f"Bearer {key}"})
    assert status == 200, text
    return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_keys_and_salts_keep_both_caches_apart_through_the_router(fleet):
    before = total(fleet.servers, "prefix_cache_hits_total")
    for key in ("secret", "other"):
        for salt in (None, "pepper", "paprika"):
            assert cached(fleet.router, tokens(40, 80) | {"cache_salt": salt}, key) == 39
    assert total(fleet.servers, "prefix_cache_hits_total") == before


def test_another_key_cannot_fetch_or_release_a_transfer(fleet):
    prefill, decode, body = fleet.prefills[0], fleet.decodes[0], tokens(40, 81)
    asking = {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    held = {"kv_transfer_params": answer(prefill, TEXT, body | asking)["kv_transfer_params"]}
    other = {"headers": {"Authorization": "Bearer other"}}
    for server in (prefill, decode):
        assert server.ask("/kv_transfer/release", held, **other)[0] == 200
        assert server.ask(TEXT, held | {"prompt": ""}, **other)[0] == 400
    assert cached(decode, body | held, "other") == 0
    assert total([prefill], "kv_transfer_held") == 1
    assert cached(decode, body | held, "secret") == 39


def test_kv_held_under_one_salt_is_not_sent_for_another(fleet):
    prefill, decode, body = fleet.prefills[0], fleet.decodes[0], tokens(40, 82)
    asking = {"cache_salt": "pepper", "kv_transfer_params": {"do_remote_decode": True}}
    held = {"kv_transfer_params": answer(prefill, TEXT, body | asking)["kv_transfer_params"]}
    assert cached(decode, body | held | {"cache_salt": "paprika"}, "secret") == 0
    for secret in ("pepper", "paprika", "secret"):
        assert secret not in prefill.log + decode.log + json.dumps(held)


def test_with_no_decode_server_the_router_says_so_and_frees_the_prompt(fleet):
    prefill = fleet.prefills[0]
    before = total([prefill], "prompt_tokens_total")
    with reserved_port() as port:
        flags = ("--prefill", prefill.url, "--decode", f"127.0.0.1:{port}")
        with starting(
            "route", *flags, key="secret", program=("-Ximporttime", "-mhexinfer")
        ) as lone:
            status, text = lone.ask(TEXT, tokens(40, 10))
            assert status == 503 and "No decode server" in text
            assert lone.ask("/health")[0] == 503
            wait_until(prefill.is_idle)
            assert "fastapi" in lone.log and "| torch" not in lone.log.replace("  ", "")
    assert total([prefill], "prompt_tokens_total") - before == 40


def test_a_prompt_that_no_decode_server_pulled_is_freed_after_its_answer(fleet, long_model):
    prefill = fleet.prefills[0]
    with reserved_port() as port:
        flags = (*FLAGS, "--kv-role", "decode", "--kv-peers", f"127.0.0.1:{port}")
        with starting("serve", long_model, *flags, key="secret") as unpaired:
            assert unpaired.ask("/health")[0] == 200
            flags = ("--prefill", prefill.url, "--decode", unpaired.url)
            with starting("route", *flags, key="secret") as router:
                body = tokens(40, 11)
                assert choices(router, TEXT, body) == choices(prefill, TEXT, body)
                wait_until(prefill.is_idle)


def test_a_frozen_decode_servers_request_goes_to_another(fleet):
    frozen, bodies = fleet.decodes[0].process, [tokens(40, 12), tokens(40, 13)]
    frozen.send_signal(signal.SIGSTOP)
    try:
        # They take turns, so one of the two goes to it.
        answers = [choices(fleet.router, TEXT, body) for body in bodies]
        assert json.loads(fleet.router.ask("/health")[1])["decode"] == 1
    finally:
        frozen.send_signal(signal.SIGCONT)
    assert answers == [choices(fleet.prefills[0], TEXT, body) for body in bodies]


def test_an_http_port_given_for_the_kv_port_is_refused(fleet):
    specs = [CacheSpec((CachePlane("key", 1, 1, DType.FLOAT32),))]
    with (
        decoding(specs, Side(1, Layout.HND, 16), f"127.0.0.1:{fleet.prefills[0].port}") as decode,
        pytest.raises(HexinferError, match="--kv-port, not its --port"),
    ):
        decode.wait_for_peers()


@pytest.mark.parametrize(
    ("secret", "cause"), [("secret", "in their secret"), ("other\nsecret", "differ in model")]
)
def test_the_api_keys_together_are_the_secret_and_one_of_them_is_not(fleet, secret, cause):
    specs = [CacheSpec((CachePlane("key", 1, 1, DType.FLOAT32),))]
    side, address = Side(1, Layout.HND, 16), fleet.prefills[0].kv_address
    with (
        decoding(specs, side, address, kv_secret=secret) as decode,
        pytest.raises(HexinferError, match=cause),
    ):
        decode.wait_for_peers()


def test_a_url_that_is_none_is_refused():
    command = [sys.executable, "-m", "hexinfer", "route", "--prefill", "ftp://a", "--decode", "b"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode == 2 and "--prefill takes URLs" in result.stderr


@pytest.mark.parametrize("victim", [0, 2], ids=["prefill", "decode"])
def test_a_server_killed_in_mid_transfer_loses_no_request_and_leaks_no_block(fleet, victim):
    bodies = [tokens(3000, seed=20 + 10 * victim + n) for n in range(4)]
    fleet.trigger(victim).touch()
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda body: choices(fleet.router, TEXT, body), bodies))
    assert fleet.servers[victim].process.wait(60) == -9
    assert answers == [choices(fleet.prefills[1], TEXT, body) for body in bodies]
    assert total(alive(fleet.servers), "kv_transfer_failures_total") > 0
    late = answer(fleet.router, TEXT, tokens(40, 60 + victim))
    assert late["usage"]["prompt_tokens_details"]["cached_tokens"] == 39


def test_a_stream_whose_decode_server_dies_ends_with_an_error(fleet):
    body = tokens(30, 70) | {"max_tokens": 32_000, "stream": True}
    with contextlib.closing(fleet.router.send(TEXT, body)) as connection:
        response = connection.getresponse()
        next(server for server in fleet.decodes if not server.is_idle()).process.kill()
        assert events(response.read().decode())[-1]["error"]["code"] == 502
    wait_until(lambda: len(alive(fleet.decodes)) == 1)
    for server in alive(fleet.servers):
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log
