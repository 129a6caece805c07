import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.actor import save_tagged_model
from support.chat_page import CONTEXT, ChatPage, PageActor
from support.server import PATIENCE, hosting, tiny_app

expect.set_options(timeout=PATIENCE * 250)


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    model = save_tagged_model(tmp_path_factory.mktemp("page"), CONTEXT)
    with contextlib.closing(PageActor(model)) as actor:
        yield actor


@pytest.fixture(scope="session")
def server(actor):
    with hosting(tiny_app(actor.engine)) as server:
        yield server


@pytest.fixture(scope="session")
def browser():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert program, "Install chromium, or name it in CHROMIUM."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])


@pytest.fixture
def visit(browser, server, actor):
    """Opens tabs of one new profile. No script may fail, and nothing may be sought elsewhere."""
    faults, requested = [], []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as profile:
        profile.on("weberror", lambda failure: faults.append(failure.error))
        profile.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        profile.on("request", lambda request: requested.append(request.url))

        def visit(url=server.url, script=None):
            tab = profile.new_page()
            if script:
                tab.add_init_script(script)
            tab.goto(url)
            return ChatPage(tab, actor)

        yield visit
    assert faults == []
    assert [url for url in requested if not url.startswith("http://127.0.0.1:")] == []


@pytest.fixture
def chat(visit):
    return visit().ready()
