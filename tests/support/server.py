"""A real `hexinfer serve` process on a free loopback port."""

import contextlib
import functools
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

PATIENCE = 120


class Server:
    def __init__(self, process, log, key):
        self.process, self._log, self.key = process, log, key

    @functools.cached_property
    def port(self):
        """Waits until it listens."""
        return int(wait_until(lambda: self._find(r"Listening on http://[\d.]+:(\d+)\n")))

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def kv_address(self):
        return wait_until(lambda: self._find(r"Sending KV from (\S+)\n"))

    @property
    def log(self):
        return self._log.read_text()

    def client(self, **settings):
        import openai

        usual = {"api_key": self.key or "none", "max_retries": 0, "timeout": PATIENCE}
        return openai.OpenAI(base_url=f"{self.url}/v1", **usual | settings)

    def anthropic(self, **settings):
        import anthropic

        usual = {"api_key": self.key or "none", "max_retries": 0, "timeout": PATIENCE}
        return anthropic.Anthropic(base_url=self.url, **usual | settings)

    def send(self, path, body=None, *, headers=None, window=None, method=None):
        """Returns the connection, unread. `window` shrinks its receive buffer."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        connection.connect()
        if window:
            connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
        if headers is None:
            headers = {"Authorization": f"Bearer {self.key}"}
        payload = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, payload, headers)
        return connection

    def ask(self, path, body=None, **settings):
        """Returns the status and the text of the answer."""
        with contextlib.closing(self.send(path, body, **settings)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def metric(self, name, label=""):
        lines = re.findall(rf"(?m)^{name}(\{{.*\}})? (\S+)$", self.ask("/metrics")[1])
        assert lines, f"there is no {name}"
        return sum(float(value) for labels, value in lines if label in labels)

    def is_idle(self):
        gauges = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        return not any(self.metric(f"vllm:{name}") for name in gauges)

    def _find(self, pattern):
        assert self.process.poll() is None, self.log
        found = re.search(pattern, self.log)
        return found and found[1]


@contextlib.contextmanager
def serving(model, *flags, **settings):
    with starting("serve", model, *flags, **settings) as server:
        assert server.port
        yield server


@contextlib.contextmanager
def starting(command, *arguments, key="", program=("-m", "hexinfer"), prefix=()):
    """Does not wait for it. `key` reaches the server through the environment."""
    command = [*prefix, sys.executable, *program, command, "--port", "0", *map(str, arguments)]
    environment = os.environ | {"VLLM_API_KEY": key, "HEXINFER_API_KEY": ""}
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            yield Server(process, Path(log.name), key)
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def serving_in_process(engine, **settings):
    """For an engine with a test's own adapter. Yields an OpenAI client."""
    with hosting(tiny_app(engine, **settings)) as server, server.client() as client:
        yield client


def router_app(prefill, decode, **settings):
    from hexinfer.server.router.app import build_router
    from hexinfer.server.settings import RouterSettings

    urls = ([server.url for server in servers] for servers in (prefill, decode))
    return build_router(
        RouterSettings(**dict(zip(("prefill", "decode"), urls, strict=True)), **settings)
    )


def tiny_app(engine, **settings):
    from hexinfer.server.app import build_app
    from hexinfer.server.settings import ServerSettings

    return build_app(engine, ServerSettings(model="tiny", names=["tiny"], **settings))


@contextlib.contextmanager
def hosting(app):
    """On a thread of this process. Yields a `Server` with no process and no log."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as bound:
        thread = threading.Thread(target=server.run, args=([bound],))
        thread.start()
        hosted = Server(None, None, "")
        hosted.port = bound.getsockname()[1]
        try:
            yield hosted
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def reserved_port():
    """Closed until a server of ours takes it, and given to nobody else meanwhile."""
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def named_events(text):
    """The objects of a stream whose events carry their types as names."""
    pairs = [each.split("\ndata: ") for each in text.split("\n\n") if each and each[0] != ":"]
    found = [json.loads(data) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {each['type']}" for each in found]
    return found


def events(text):
    """The objects of a finished event stream."""
    *lines, done = (
        line.removeprefix("data: ") for line in text.split("\n\n") if line[:1] not in ":"
    )
    assert done == "[DONE]"
    return [json.loads(line) for line in lines]
