"""`serve --data-parallel-size`, as real processes."""

import contextlib
import json
import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.models import save_byte_tokenizer, save_tiny_model
from support.processes import assert_all_end
from support.server import events, serving, starting, wait_until

CHAT = "/v1/chat/completions"
TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"
SYSTEM = {"role": "system", "content": "Answer in few words. " * 5}
SITE = "https://a.example"
BLOCK = 16


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("long"), max_position_embeddings=32_768)
    save_byte_tokenizer(folder, chat_template=TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def server(model):
    flags = ("-dp", 2, "--kv-cache-memory-bytes", "64MiB", "--allowed-origins", f'["{SITE}"]')
    with serving(model, *flags, key="k") as server:
        yield server


def replicas(server):
    found = re.findall(r"Replica (\d), process (\d+)", server.log)
    return len(found) == 2 and [int(pid) for _, pid in sorted(found)]


def test_each_has_cores_of_its_own_behind_one_servers_routes(server):
    first, second = map(os.sched_getaffinity, wait_until(lambda: replicas(server)))
    assert first.isdisjoint(second)
    assert server.ask("/health") == (200, '{"replica":2}')
    assert server.ask("/v1/models", headers={})[0] == 401
    assert CHAT in json.loads(server.ask("/openapi.json")[1])["paths"]
    with contextlib.closing(server.send("/health", headers={"Origin": SITE})) as sent:
        assert sent.getresponse().headers["Access-Control-Allow-Origin"] == SITE
    with server.client() as client:
        name = client.models.list().data[0].id
        last = None
        for _ in range(3):
            earlier = {"previous_response_id": last.id} if last else {}
            last = client.responses.create(model=name, input="Hi", max_output_tokens=2, **earlier)
        assert client.responses.retrieve(last.id).id == last.id


def test_a_request_has_one_line_in_the_log_whoever_answers_it(server):
    body = {"prompt": "Hi", "max_tokens": 1}
    for name, key in (("served", "k"), ("refused", "other")):
        headers = {"Authorization": f"Bearer {key}", "X-Request-Id": name}
        server.ask("/v1/completions", body, headers=headers)
        wait_until(lambda name=name: f"id={name}" in server.log)
    assert server.log.count("id=served") == server.log.count("id=refused") == 1
    assert re.search(r"Replica \d: POST .*id=served", server.log)


def test_interleaved_conversations_stay_with_their_caches(server):
    def converse(number):
        messages, reusable, cached, before = [SYSTEM], 0, 0, 0
        for turn in range(5):
            messages.append({"role": "user", "content": f"Topic {number}, part {turn}. " * 8})
            status, text = server.ask(CHAT, {"messages": messages, "max_tokens": 8})
            assert status == 200, text
            usage = json.loads(text)["usage"]
            reusable += before
            cached += min(before, usage["prompt_tokens_details"]["cached_tokens"])
            before = usage["prompt_tokens"] // BLOCK * BLOCK
            messages.append({"role": "assistant", "content": "Noted."})
        return cached, reusable

    with ThreadPoolExecutor(16) as pool:
        cached, reusable = map(sum, zip(*pool.map(converse, range(16)), strict=True))
    print(f"{cached} of {reusable} reusable tokens were cached")
    assert cached >= 0.9 * reusable
    shares = [server.metric("vllm:prompt_tokens_total", f'engine="{n}"') for n in range(2)]
    assert min(shares) > 0.2 * sum(shares)


def test_a_killed_replica_loses_only_its_open_streams(server):
    pids = replicas(server)
    body = {"prompt": "Go", "max_tokens": 30_000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as stack:
        streams = []
        for _ in range(2):
            sent = stack.enter_context(contextlib.closing(server.send("/v1/completions", body)))
            streams.append(sent.getresponse())
            streams[-1].readline()
        os.kill(pids[0], signal.SIGKILL)
        wait_until(lambda: server.ask("/health")[1] == '{"replica":1}')
        made = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > made + 100)
        assert server.metric("router_server_requests") == 1
        for _ in range(3):
            status, text = server.ask("/v1/completions", body | {"max_tokens": 2})
            assert (status, events(text)[-1]["choices"][0]["finish_reason"]) == (200, "length")
    assert "Traceback" not in server.log
    server.process.kill()
    assert_all_end(pids)


def test_a_stream_outlasts_a_sigterm_to_every_process(model):
    """As systemd sends it."""
    body = {"prompt": "Go", "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with serving(model, "-dp", 2, "--kv-cache-memory-bytes", "64MiB") as server:
        pids = wait_until(lambda: replicas(server))
        with contextlib.closing(server.send("/v1/completions", body)) as sent:
            stream = sent.getresponse()
            first = stream.readline()
            for pid in (*pids, server.process.pid):
                os.kill(pid, signal.SIGTERM)
            last = events((first + stream.read()).decode())[-1]
        assert last["choices"][0]["finish_reason"] == "length"
        assert server.process.wait() == 0
        assert_all_end(pids)


def test_a_refusal_is_given_once(model):
    with starting("serve", model, "-dp", 2, "--max-model-len", 10**6) as server:
        assert server.process.wait() == 2
        assert server.log.count("the model was made for") == 1
        assert "Traceback" not in server.log
