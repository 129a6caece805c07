"""One client learns nothing of another, and a web page from elsewhere gets nothing."""

import contextlib
import json

import pytest

from hexinfer import EngineOptions
from hexinfer.engine import AsyncEngine
from hexinfer.wiring import build_engine
from support.server import hosting, router_app, tiny_app

TEXT, CHAT = "/v1/completions", "/v1/chat/completions"
SECRET = "The password of the vault is swordfish, and nobody may know."
LISTED = "http://localhost:3000"


@pytest.fixture(scope="module")
def engine(tiny_model):
    options = EngineOptions(device="cpu", threads=1, kv_cache_memory_bytes="4MiB")
    with contextlib.closing(AsyncEngine(build_engine(tiny_model, options))) as engine:
        yield engine


@pytest.fixture(scope="module")
def keyed(engine):
    with hosting(tiny_app(engine, api_keys=["one", "two"])) as server:
        yield server


@pytest.fixture(scope="module", params=["server", "router"])
def keyless(request, engine):
    with hosting(tiny_app(engine, allowed_origins=[LISTED])) as server:
        if request.param == "server":
            yield server
        else:
            with hosting(router_app([server], [server])) as router:
                yield router


def cached(server, path, body, key):
    status, text = server.ask(path, body, headers={"Authorization": f"Bearer {key}"})
    assert status == 200 and "pepper" not in text
    return json.loads(text)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (TEXT, {"prompt": SECRET}),
        (TEXT, {"prompt": SECRET, "truncate_prompt_tokens": 40}),
        (CHAT, {"messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}),
    ],
)
def test_the_prefix_cache_is_kept_apart_by_key_and_by_salt(keyed, path, body):
    for key in ("one", "two"):
        for salt in (None, "pepper", "pepper\0", "one", "\u4e2d"):
            salted = body | {"cache_salt": salt}
            assert cached(keyed, path, salted, key) == 0
            assert cached(keyed, path, salted, key) >= 32


def test_a_refusal_does_not_quote_the_salt(keyed):
    keyed.key = "one"
    for body in (
        {"prompt": "a", "cache_salt": ["pepper"]},
        {"prompt": "a", "cache_salt": "pepper" * 200},
        {"prompt": "", "cache_salt": "pepper"},
        b'[{"cache_salt": "pepper"}]',
    ):
        status, text = keyed.ask(TEXT, body)
        assert status == 400 and "pepper" not in text


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://elsewhere.example"}, 403),
        ({"Origin": "https://elsewhere.example", "Sec-Fetch-Site": "cross-site"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost:4000", "Host": "localhost:8000"}, 403),
        # DNS rebinding: to the browser the page is this server's own, and may set most headers.
        ({"Origin": "http://rebound.example:80", "Host": "rebound.example:80"}, 403),
        ({"Origin": "http://a.example", "Host": "a.example", "X-Forwarded-Proto": "https"}, 403),
        ({"Host": "any.example"}, 200),
        ({"Origin": LISTED}, 200),
        ({"Origin": "http://localhost:8000", "Host": "localhost:8000"}, 200),
        ({"Origin": "chrome-extension://abc"}, 200),
        # A page that a reverse proxy serves beside the API.
        ({"Origin": "https://chat.example", "Sec-Fetch-Site": "same-origin"}, 200),
        ({"Origin": "https://chat.example", "Host": "chat.example"}, 200),
    ],
)
def test_with_no_key_a_page_from_elsewhere_is_refused(keyless, headers, status):
    for path in (TEXT, "/tokenize"):
        got, text = keyless.ask(
            path, {"prompt": "a"}, headers=headers | {"Content-Type": "text/plain"}
        )
        assert got == status and ("--allowed-origins" in text) == (status == 403)


def test_a_page_that_has_a_key_is_served_from_anywhere(keyed):
    headers = {"Origin": "https://elsewhere.example", "Authorization": "Bearer one"}
    assert keyed.ask(TEXT, {"prompt": "a"}, headers=headers)[0] == 200
