"""Clients that leave, dawdle or crowd in, and servers that stop."""

import json
import signal
import socket
from contextlib import closing

import openai
import pytest

from support.server import PATIENCE, events, serving, wait_until

# The client marks the completions route so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

TEXT = "/v1/completions"
ENDLESS = {"prompt": "a", "max_tokens": 130_000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "Hello"}]
SMALL = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "1MiB")
# A server whose steps take no effect while one file exists, and fail once another does.
STEERED = """
import pathlib, sys, time
from hexinfer.cli import main
from hexinfer.engine import Engine

folder, step = pathlib.Path(sys.argv.pop(1)), Engine.step

def steered(self):
    if (folder / "fail").exists():
        raise RuntimeError("the device is lost")
    return (time.sleep(0.01) or []) if (folder / "pause").exists() else step(self)

Engine.step = steered
main()
"""


def under_way(server):
    return sum(server.metric(f"vllm:num_requests_{state}") for state in ("running", "waiting"))


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_its_blocks(server, stream):
    aborted = server.metric("vllm:request_success_total", "abort")
    with closing(server.send(TEXT, ENDLESS | {"stream": stream, "n": 2})):
        wait_until(lambda: server.metric("vllm:kv_cache_usage_perc"))
    wait_until(server.is_idle)
    assert server.metric("vllm:request_success_total", "abort") == aborted + 2


def test_a_full_queue_turns_requests_away_until_there_is_room(server, client):
    with closing(server.send(TEXT, ENDLESS | {"n": 16})):
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 8)
        with pytest.raises(openai.RateLimitError, match="queue is full"):
            client.completions.create(model="tiny", prompt="a")
        assert server.ask("/health")[0] == 200
    wait_until(server.is_idle)
    assert len(client.completions.create(model="tiny", prompt="a", n=16).choices) == 16


def test_a_reader_that_does_not_read_stalls_nobody_and_loses_nothing(server):
    # About 7 MB of events, which is more than the sockets hold.
    body = {"messages": HELLO, "n": 8, "max_tokens": 500, "ignore_eos": True, "stream": True}
    body |= {"logprobs": True, "top_logprobs": 20, "return_tokens_as_token_ids": True}
    goal = server.metric("vllm:generation_tokens_total") + 4000
    with closing(server.send("/v1/chat/completions", body, window=1 << 16)) as slow:
        wait_until(lambda: server.metric("vllm:generation_tokens_total") == goal)
        assert server.is_idle() and server.ask(TEXT, {"prompt": "a"})[0] == 200
        assert len(events(slow.getresponse().read().decode())) == 4000


def test_a_long_text_being_tokenised_stalls_nobody(server):
    with closing(server.send("/tokenize", {"prompt": "word " * 200_000})) as long:
        for _ in range(3):
            assert server.ask(TEXT, {"prompt": "a", "max_tokens": 1})[0] == 200
        long.sock.setblocking(False)
        with pytest.raises(BlockingIOError):
            long.sock.recv(1, socket.MSG_PEEK)
        long.sock.settimeout(PATIENCE)
        assert json.load(long.getresponse())["count"] == 1_000_001


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def test_sigterm_lets_a_chat_run_to_the_end_of_its_context(tiny_model, tmp_path):
    (tmp_path / "pause").touch()
    (tmp_path / "chat.jinja").write_text("{{ messages[0].content }}!")
    flags = (*SMALL, "--chat-template", tmp_path / "chat.jinja", "--api-key", "one", "two")
    with serving(tiny_model, *flags, key="unused", program=("-c", STEERED, tmp_path)) as server:
        assert server.ask("/v1/models")[0] == 401
        server.key = "two"
        body = {"messages": HELLO, "ignore_eos": True}
        with closing(server.send("/v1/chat/completions", body)) as open_request:
            wait_until(lambda: under_way(server))
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: refuses_connections(server))
            (tmp_path / "pause").unlink()
            usage = json.load(open_request.getresponse())["usage"]
        assert (usage["prompt_tokens"], usage["total_tokens"]) == (len("Hello!"), 512)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_a_drain_that_takes_too_long_ends_its_requests_with_an_error(long_model):
    flags = (*SMALL, "--kv-cache-memory-bytes", "256MiB", "--shutdown-timeout", 1)
    with serving(long_model, *flags) as server:
        whole, stream = (server.send(TEXT, ENDLESS | {"stream": on}) for on in (False, True))
        wait_until(lambda: under_way(server) == 2)
        server.process.send_signal(signal.SIGTERM)
        assert "shut down" in events(stream.getresponse().read().decode())[-1]["error"]["message"]
        assert whole.getresponse().status == 503
        assert server.process.wait(PATIENCE) == 0 and "Traceback" not in server.log


@pytest.mark.parametrize(
    ("timeout", "signals"), [(1, [signal.SIGTERM]), (1000, [signal.SIGINT, signal.SIGINT])]
)
def test_a_drain_that_is_cut_short_leaves_no_traceback(long_model, timeout, signals):
    flags = (*SMALL, "--kv-cache-memory-bytes", "256MiB", "--shutdown-timeout", timeout)
    # Its scores are more than the sockets hold.
    scored = {"prompt": "a" * 1000, "n": 8, "prompt_logprobs": 20, "stream": True}
    unfinished = {"Content-Length": "100"}
    with (
        serving(long_model, *flags) as server,
        closing(server.send(TEXT, ENDLESS | scored, window=1 << 12)),
        closing(server.send(TEXT, b"{", headers=unfinished)) as uploading,
        closing(server.send(TEXT, ENDLESS)) as waiting,
    ):
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > 200)
        for number in signals:
            server.process.send_signal(number)
            wait_until(lambda: refuses_connections(server))
        assert waiting.getresponse().status == uploading.getresponse().status == 503
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


def test_a_dead_engine_fails_its_requests_and_the_health_check(tiny_model, tmp_path):
    (tmp_path / "pause").touch()
    with (
        serving(tiny_model, *SMALL, program=("-c", STEERED, tmp_path)) as server,
        server.client() as client,
        closing(server.send(TEXT, {"prompt": "a"})) as whole,
    ):
        stream = client.completions.create(model=str(tiny_model), prompt="a", stream=True)
        wait_until(lambda: under_way(server) == 2)
        assert server.ask("/health")[0] == 200
        (tmp_path / "fail").touch()
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        assert whole.getresponse().status == 503
        assert server.ask("/health")[0] == server.ask(TEXT, {"prompt": "a"})[0] == 503
        assert "the device is lost" in server.log
