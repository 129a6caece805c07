"""What an operator relies on: ids, logs, metrics, probes, keep-alives, and the router's share."""

import asyncio
import contextlib
import json
import logging
import re
import threading

import pytest

import hexinfer
from support.actor import call
from support.server import (
    PATIENCE,
    Server,
    events,
    hosting,
    named_events,
    router_app,
    starting,
    tiny_app,
    wait_until,
)

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ASK = {"role": "user", "content": "Weather?"}
BODIES = {
    CHAT: {"messages": [ASK]},
    RESPONSES: {"input": [ASK]},
    MESSAGES: {"messages": [ASK], "max_tokens": 50},
}
# A server that does not load its model while a file exists.
HELD = """
import pathlib, sys, time
import hexinfer.cli.service as service
import hexinfer
hold = pathlib.Path(sys.argv.pop(1))
build = service.build_any_engine

def held(*arguments, **keywords):
    while hold.exists():
        time.sleep(0.01)
    return build(*arguments, **keywords)

service.build_any_engine = held
hexinfer.cli.main()
"""


@pytest.fixture
def lines(caplog):
    """Returns the log's line for a request id, once it is written."""
    caplog.set_level(logging.INFO, "hexinfer.activity")
    return lambda name: wait_until(lambda: [m for m in caplog.messages if f"id={name}" in m])


@pytest.fixture(scope="module")
def pair(actor):
    with contextlib.ExitStack() as stack:
        apps = (tiny_app(actor.engine, keep_alive_interval=0.02) for _ in range(2))
        yield [stack.enter_context(hosting(app)) for app in apps]


@pytest.fixture(scope="module")
def router(pair):
    app = router_app(pair[:1], pair, api_keys=["one", "two"], root_path="/llm")
    with hosting(app) as router:
        router.key = "one"
        yield router


@contextlib.contextmanager
def paused(actor, monkeypatch):
    """As a long prompt holds up a slow machine."""
    go_on, step = threading.Event(), actor.engine.engine.step
    monkeypatch.setattr(actor.engine.engine, "step", lambda: go_on.wait(PATIENCE) and step())
    try:
        yield
    finally:
        go_on.set()


def read_until(response, sign, count):
    text = ""
    while text.count(sign) < count:
        text += response.readline().decode()
    return text


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, ": keep-alive"), (RESPONSES, "event: response.in_progress"), (MESSAGES, "event: ping")],
)
def test_a_stream_that_waits_sends_keep_alives(actor, pair, monkeypatch, path, sign):
    actor.will_say("Hi")
    with paused(actor, monkeypatch):
        connection = pair[0].send(path, BODIES[path] | {"stream": True})
        text = read_until(response := connection.getresponse(), sign, 3)
    with contextlib.closing(connection):
        text += response.read().decode()
    last = (events if path == CHAT else named_events)(text)[-1]
    assert '"H"' in text and "error" not in last


@pytest.fixture
def held_router(pair):
    """With the event for which its prefill server waits."""
    go_on = threading.Event()

    async def slow_prefill(scope, receive, send):
        if scope["type"] == "http":
            if scope["method"] == "POST":
                await asyncio.to_thread(go_on.wait, PATIENCE)
            await send({"type": "http.response.start", "status": 200})
            await send({"type": "http.response.body", "body": b"{}"})

    with (
        hosting(slow_prefill) as prefill,
        hosting(router_app([prefill], pair, keep_alive_interval=0.02)) as router,
    ):
        yield router, go_on
        go_on.set()


def test_the_router_keeps_a_stream_alive_during_prefill_and_can_still_refuse(actor, held_router):
    router, go_on = held_router
    for tokens, ending in ((5, "message_stop"), (0, "error")):
        actor.will_say("Hi")
        go_on.clear()
        body = BODIES[MESSAGES] | {"stream": True, "max_tokens": tokens}
        with contextlib.closing(router.send(MESSAGES, body)) as connection:
            text = read_until(response := connection.getresponse(), "event: ping", 2)
            go_on.set()
            assert named_events(text + response.read().decode())[-1]["type"] == ending


def test_a_response_that_the_router_opens_during_prefill_is_one_stream(actor, held_router):
    router, go_on = held_router
    actor.will_say("Hi")
    with router.client() as client, client.responses.stream(model="tiny", input="?") as stream:
        seen = [next(stream) for _ in range(3)]
        go_on.set()
        seen += stream
        stored = client.responses.retrieve(seen[0].response.id)
    assert [event.sequence_number for event in seen] == list(range(len(seen)))
    assert [event.type for event in seen].count("response.created") == 1
    assert stored.output_text == seen[-1].response.output_text == "Hi"


def test_a_request_keeps_its_id_through_the_router_and_has_a_line_in_each_log(actor, router, lines):
    actor.will_say("Hi")
    headers = {"x-api-key": "one", "X-Request-Id": "trace-7"}
    with contextlib.closing(
        router.send(f"/llm{MESSAGES}", BODIES[MESSAGES], headers=headers)
    ) as sent:
        assert sent.getresponse().headers.get_all("x-request-id") == ["trace-7"]
    assert wait_until(lambda: len(lines("trace-7")) == 3)
    pattern = (
        r"POST /v1/messages 200 \S+ id=trace-7 prompt=27 cached=\d+ completion=3 .*finish=stop"
    )
    assert any(re.match(pattern, line) for line in lines("trace-7"))
    with contextlib.closing(router.send("/a%0Ab", headers={"X-Request-Id": "a b"})) as sent:
        (line,) = lines(sent.getresponse().headers["x-request-id"])
    assert re.fullmatch(r"GET /a%0Ab 401 \S+ id=[0-9a-f]{32}", line)


def test_a_prefix_miss_says_where_the_prompt_parted_and_quotes_nothing(actor, scripted, lines):
    def miss(name, *texts, key="one", **fields):
        actor.will_say("Hi")
        roles = ("user", "assistant")
        turns = [{"role": roles[place % 2], "content": text} for place, text in enumerate(texts)]
        body = {"messages": turns, "system": "Quince " * 9, "max_tokens": 5, "cache_salt": "miss"}
        headers = {"x-api-key": key, "X-Request-Id": name}
        assert scripted.ask(MESSAGES, body | fields, headers=headers)[0] == 200
        (line,) = lines(name)
        assert not re.search("Quince|Pear|Plum", line)
        return line.partition("prefix_miss=")[2]

    assert miss("first", "Pear") == miss("longer", "Pear", "Plum tree", "Pear") == ""
    token = len(actor.prompts[-1].partition("tree")[0].replace("</s>", "-").replace("<s>", "-"))
    assert re.fullmatch(
        rf'"parted at token {token} of \d+, in messages\[1\]"',
        miss("edited", "Pear", "Plum jam", "Pear"),
    )
    assert miss("stranger", "Pear", "Plum pie", "Pear", key="two") == ""
    assert miss("system", "Pear", system="Quince Pear").endswith('in system"')
    assert miss("tools", "Pear", tools=[{"name": "f", "input_schema": {}}]).endswith('other tools"')


def test_a_later_chat_turn_finds_the_whole_earlier_prompt_cached(actor, scripted):
    def ask(text, messages):
        actor.will_say(text)
        body = {"messages": messages, "tools": [{"function": {"name": "now"}}]}
        return json.loads(scripted.ask(CHAT, body)[1])

    first = ask(call("now"), [ASK])
    second = ask("Noon", [ASK, first["choices"][0]["message"], {"role": "tool", "content": "12"}])
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["prompt_tokens"]


def test_the_router_finds_a_stored_response_and_keeps_its_keys_apart(actor, router):
    def respond(**fields):
        actor.will_say("Hi")
        return router.ask(RESPONSES, {"input": "?"} | fields)

    other = {"headers": {"Authorization": "Bearer two"}}
    for _ in range(2):
        stored = json.loads(respond()[1])["id"]
        assert [respond(previous_response_id=stored)[0] for _ in range(2)] == [200, 200]
        assert router.ask(f"{RESPONSES}/{stored}", **other)[0] == 404
        statuses = [
            router.ask(f"{RESPONSES}/{stored}", method=m)[0] for m in ("GET", "DELETE", "GET")
        ]
        assert statuses == [200, 200, 404]
    assert router.ask(f"{MESSAGES}/count_tokens", {"messages": [ASK]}) == (
        200,
        '{"input_tokens":27}',
    )


@pytest.mark.parametrize("kind", ["scripted", "router"])
def test_probes_need_no_key_and_statuses_are_counted(request, kind):
    server = request.getfixturevalue(kind)
    for method, path in (("HEAD", "/health"), ("GET", "/ping"), ("POST", "/ping")):
        assert server.ask(path, method=method, headers={})[0] == 200
    assert json.loads(server.ask("/version")[1]) == {"version": hexinfer.__version__}
    assert server.ask("/detokenize", {})[0] == 400
    labels = 'handler="/detokenize",method="POST",status="4xx"'
    assert wait_until(lambda: f"http_requests_total{{{labels}}} 1.0" in server.ask("/metrics")[1])
    assert kind == "scripted" or server.metric("router_server_up") == 3


def test_a_server_set_up_by_a_file_answers_503_until_it_is_ready(tiny_model, tmp_path):
    (hold := tmp_path / "hold").touch()
    (config := tmp_path / "config.yaml").write_text(
        f"model: {tiny_model}\ndevice: cpu\nthreads: 1\nroot-path: /llm\nlog-stats-interval: 0.05\n"
        "hf-overrides:\n  max_position_embeddings: 100\n"
    )
    with starting("serve", "--config", config, program=("-c", HELD, hold)) as server:
        early = Server(None, None, "")
        early.port = int(wait_until(lambda: re.search(r":(\d+) answers 503", server.log))[1])
        assert early.ask("/health")[0] == 503
        assert json.loads(early.ask(f"/llm{MESSAGES}", {})[1])["type"] == "error"
        hold.unlink()
        assert server.port == early.port
        for path in ("/llm/v1/models", "/v1/models"):
            assert json.loads(server.ask(path)[1])["data"][0]["max_model_len"] == 100
        assert server.ask("/v1/completions", {"prompt": "a"})[0] == 200
        assert server.ask("/llm/v1/completions/", {})[0] == 404
        wait_until(lambda: re.search(r"output [1-9][\d.]* tokens/s, running", server.log))
        wait_until(lambda: "POST /v1/completions 200" in server.log)
