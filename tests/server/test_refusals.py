import json
import socket
from contextlib import closing

import openai
import pytest
from typer.testing import CliRunner

from hexinfer import HexinferError
from hexinfer.cli import app

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
USUAL = {
    CHAT: {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1},
    TEXT: {"prompt": "a"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BARE_SCHEMA = {"type": "json_schema", "json_schema": {"type": "object"}}
BROKEN_CALL = {"function": {"name": "f", "arguments": 1}}
HUGE_CALL = {"function": {"name": "f", "arguments": json.dumps({"a": [1] * 300_000})}}
LONG = ["", " " * 5000]


def refusal(reply):
    error = json.loads(reply[1])["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return reply[0], error["message"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (TEXT, {"prompt": None}, "prompt: Field required"),
        (TEXT, {"prompt": ""}, "empty"),
        (TEXT, {"prompt": []}, "empty"),
        (TEXT, {"prompt": [1, "a"]}, "prompt."),
        (TEXT, {"prompt": [320]}, "from 0 to 319"),
        (TEXT, {"prompt": "\ud800"}, "surrogate"),
        (TEXT, {"prompt": "a " * 2_000_000}, "max_model_len"),
        (TEXT, {"prompt": ["a"] * 1025}, "over 1024"),
        (TEXT, {"prompt": ["a", "", "a"]}, "Prompt 1: The prompt is empty"),
        (TEXT, {"prompt": ["a" * 70_000] * 2, "n": 128}, "over 16777216"),
        (TEXT, {"prompt": [1] * 8000, "prompt_logprobs": 20, "n": 128}, "limit is 3000000"),
        (TEXT, {"prompt": [1] * 8000, "echo": True, "logprobs": 20, "n": 128}, "limit is 3000000"),
        (TEXT, {"allowed_token_ids": [1] * 600_000}, "at most 524288"),
        (TEXT, {"cache_salt": ""}, "cache_salt"),
        (TEXT, {"structured_outputs": {"a" * 300: 1}}, "at most 256"),
        (TEXT, {"structured_outputs": {"regex": "a", "reasoning_markers": LONG}}, "limit is 1024"),
        (TEXT, {"structured_outputs": {"regex": "a", "whitespace_pattern": LONG[1]}}, "is 4096"),
        (CHAT, {"messages": USUAL[CHAT]["messages"] * 16_385}, "at most 16384"),
        (CHAT, {"documents": [{}] * 16_385}, "at most 16384"),
        (CHAT, {"documents": [{"a": [1] * 300_000}]}, "262144 JSON items"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [HUGE_CALL]}]}, "JSON items"),
        (TEXT, {"max_tokens": 131_071}, "maximum context length"),
        (TEXT, {"max_tokens": 0}, "max_tokens"),
        (TEXT, {"temperature": "warm"}, "temperature"),
        (TEXT, {"temperature": "NaN"}, "temperature"),
        (TEXT, {"temperature": "inf"}, "temperature"),
        (TEXT, {"logit_bias": {"1": "-inf"}}, "logit_bias"),
        (TEXT, {"max_tokens": "inf"}, "max_tokens"),
        (TEXT, {"max_tokens": 1e300}, "max_tokens"),
        (TEXT, {"max_tokens": 4.5}, "max_tokens"),
        (TEXT, {"max_tokens": True}, "max_tokens"),
        (TEXT, {"prompt": [1, "2"]}, "prompt."),
        (CHAT, {"logprobs": 5}, "logprobs"),
        (CHAT, {"messages": [{"role": "user", "text": "x"}]}, "needs its content"),
        (CHAT, {"messages": [{"role": "tool", "content": None}]}, "needs its content"),
        (CHAT, {"response_format": BARE_SCHEMA}, "json_schema.schema: Field required"),
        (TEXT, {"temperature": -1}, "temperature"),
        (TEXT, {"n": 129}, "128"),
        (TEXT, {"n": 17}, "holds 16"),
        (TEXT, {"stop": ["a"] * 33}, "at most 32"),
        (TEXT, {"stop": "a" * 257}, "at most 256"),
        (TEXT, {"logprobs": 21}, "logprobs"),
        (TEXT, {"logit_bias": {"a": 1}}, "token ids"),
        (TEXT, {"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1024"),
        (TEXT, {"allowed_token_ids": [1, 320]}, "from 0 to 319"),
        (TEXT, {"suffix": "end"}, "suffix is not supported"),
        (TEXT, {"best_of": 3}, "best_of is not supported"),
        (TEXT, {"use_beam_search": True}, "not supported"),
        (TEXT, {"guided_regex": "("}, "unclosed group"),
        (TEXT, {"guided_json": {"title": "a" * 140_000}}, "the limit is 131072"),
        (TEXT, {"guided_regex": "a", "response_format": {"type": "json_object"}}, "exactly one"),
        (TEXT, {"guided_regex": "a", "bad_words": ["a"]}, "ruled out"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "reads only text"),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [BROKEN_CALL]}]}, "arguments"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template is not supported"),
        (CHAT, {"top_logprobs": 2}, "needs logprobs"),
        (CHAT, {"tool_choice": "required"}, "Add it to tools"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "needs its json_schema"),
        ("/tokenize", {"prompt": "\ud800"}, "surrogate"),
        ("/detokenize", {"tokens": [-1]}, "from 0 to 319"),
    ],
)
def test_a_bad_field_is_refused_with_its_cause(server, path, fields, cause):
    status, message = refusal(server.ask(path, USUAL.get(path, {}) | fields))
    assert status == 400 and cause in message


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "a", "top_p": NaN}', "not valid JSON"),
        (b'{"prompt": "a", "top_k": 1e999}', "top_k"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "a", "x": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
    ],
    ids=range(7),
)
def test_a_bad_body_is_refused(server, body, cause):
    status, message = refusal(server.ask(TEXT, body))
    assert status == 400 and cause in message


def test_a_huge_body_is_refused_whether_or_not_it_declares_its_size(server):
    declared = {"Authorization": "Bearer secret", "Content-Length": str(1 << 40)}
    assert refusal(server.ask(TEXT, b"", headers=declared))[0] == 413
    assert refusal(server.ask(TEXT, iter([b" " * (1 << 20)] * 9)))[0] == 413


def test_unknown_routes_and_methods_are_refused_in_the_same_shape(server):
    assert refusal(server.ask("/v1/moderations", {}))[0] == 404
    assert refusal(server.ask(TEXT))[0] == 405


def test_every_route_but_the_probes_needs_the_key(server):
    paths = [*json.loads(server.ask("/openapi.json")[1])["paths"], "/openapi.json"]
    open_paths = {path for path in paths if server.ask(path, headers={})[0] != 401}
    assert open_paths == {"/health", "/ping", "/metrics"} and len(paths) > 7
    with server.client(api_key="secre") as stranger, pytest.raises(openai.AuthenticationError):
        stranger.models.list()


@pytest.mark.parametrize(("port", "allowed"), [(3000, True), (4000, False)])
def test_only_listed_origins_may_call_from_a_browser(server, port, allowed):
    with closing(server.send("/health", headers={"Origin": f"http://localhost:{port}"})) as sent:
        assert ("access-control-allow-origin" in sent.getresponse().headers) == allowed


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tool-call-parser", "other"], "hermes, qwen3_xml"),
        (["--root-path", "llm"], "begin with a slash"),
        (["--hf-overrides", "[]"], "must be a JSON object"),
        (["--chat-template", "missing.jinja"], "neither Jinja nor a file"),
        (["--chat-template", "{{ messages }"], "template"),
        (["--api-key", ""], "is empty"),
        (["--override-generation-config", '{"top_p": 2}'], "top_p"),
        (["--allowed-origins", "*"], "JSON list"),
        ([], "Cannot listen on 127.0.0.1"),
    ],
)
def test_a_bad_set_up_is_refused_before_the_model_is_read(flags, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = CliRunner().invoke(app, ["serve", "./missing", "--port", port, *flags])
    assert isinstance(result.exception, HexinferError) and cause in str(result.exception)
