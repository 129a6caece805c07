"""A small Hugging Face hub on loopback, with the one model us/tiny."""

import contextlib
import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

import huggingface_hub.constants
import huggingface_hub.file_download

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        parts = unquote(urlparse(self.path).path).strip("/").split("/")
        listing = parts[0] == "api"
        _, name, view, revision, *file = [*parts[2:], "revision", "main"][:4] if listing else parts
        commit, span = COMMITS.get(revision, revision), self.headers.get("Range")
        self.server.requests.append(("RANGE" if span else self.command, "/".join(file)))
        if status := self.server.faults.get("/".join(file) or "listing"):
            return self.reply(status, error="EntryNotFound" * (status == 404), commit=commit)
        if name != "tiny":
            return self.reply(401, error="GatedRepo" if name == "gated" else "RepoNotFound")
        if commit not in self.server.folders:
            return self.reply(404, error="RevisionNotFound")
        folder = self.server.folders[commit]
        if listing:
            return self.reply(200, json.dumps(_listing(folder, commit, view)).encode())
        body = folder.joinpath(*file).read_bytes()
        if span:
            first, last = map(int, span.removeprefix("bytes=").split("-"))
            return self.reply(206, body[first : last + 1], commit=commit)
        return self.reply(200, body, commit=commit)

    do_HEAD = do_POST = do_GET

    def reply(self, status, body=b"", error="", commit=""):
        self.send_response(status)
        headers = {
            "Content-Length": len(body),
            "ETag": hashlib.sha1(body).hexdigest(),
            "X-Error-Code": error,
            "X-Repo-Commit": commit,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _listing(folder, commit, view):
    sizes = {p.relative_to(folder).as_posix(): p.stat().st_size for p in folder.rglob("*.*")}
    if view == "revision":
        files = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return {"id": "us/tiny", "sha": commit, "siblings": files}
    return [{"type": "file", "path": name, "size": sizes[name], "oid": "0"} for name in sizes]


@contextlib.contextmanager
def serve_hub(folders, monkeypatch):
    """`folders` has each commit's files. The real client is pointed here, and nowhere else."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folders, server.requests, server.faults = folders, [], {}
    server.published = folders[COMMITS["main"]]
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    for module in (constants, huggingface_hub.file_download):  # older releases copy it
        monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", files, raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    assert huggingface_hub.hf_hub_url("us/tiny", "a").startswith(address)
    assert huggingface_hub.HfFileSystem(skip_instance_cache=True).endpoint == address
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # the client waits between retries
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    go_offline(server)


def go_offline(server):
    server.shutdown()
    server.server_close()
