"""Fetching from a hub, through the real client, against a small one on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import huggingface_hub
import pytest

from hexinfer import EngineOptions, HexinferError
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.wiring import plan_model
from support.models import edit_json, save_byte_tokenizer, save_tiny_model

COMMITS = {"main": "a" * 40, "v2": "b" * 40}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = urlparse(self.path).path.strip("/").split("/")
        listing = parts[0] == "api"
        _, name, _, revision, *file = [*parts[2:], "revision", "main"][:4] if listing else parts
        commit = COMMITS.get(revision, revision)
        self.server.requests.append((self.command, "/".join(file)))
        if name != "tiny":
            return self.reply(401, error="GatedRepo" if name == "gated" else "RepoNotFound")
        if commit not in self.server.folders:
            return self.reply(404, error="RevisionNotFound")
        folder = self.server.folders[commit]
        if listing:
            files = [
                {"rfilename": path.name, "size": path.stat().st_size} for path in folder.iterdir()
            ]
            return self.reply(
                200, json.dumps({"id": "us/tiny", "sha": commit, "siblings": files}).encode()
            )
        return self.reply(200, folder.joinpath(*file).read_bytes(), commit=commit)

    do_HEAD = do_GET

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
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folders = {}
    for revision, commit in COMMITS.items():
        folder = folders[commit] = save_tiny_model(tmp_path_factory.mktemp(revision), shard="200KB")
        save_byte_tokenizer(folder)
        edit_json(folder / "config.json", published_as=revision)
        for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling_ours.py"):
            (folder / name).write_text("not to be fetched")
    return folders


@pytest.fixture
def hub(folders, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.folders, server.requests = folders, []
    address, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
    files = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", files)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    assert huggingface_hub.hf_hub_url("us/tiny", "a").startswith(address)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    yield server
    go_offline(server)


def go_offline(server):
    server.shutdown()
    server.server_close()


def fetch(cache, name="us/tiny", revision=None):
    model = HuggingFaceModel(name, revision, str(cache))
    return model.config()["published_as"], model.tokenizer().end_id, len(model.checkpoint().names)


def downloads(hub):
    return {file for method, file in hub.requests if method == "GET" and file}


def test_only_the_settings_and_the_indexed_shards_are_downloaded(hub, tmp_path):
    assert fetch(tmp_path) == ("main", 257, 21)
    published = hub.folders[COMMITS["main"]]
    assert downloads(hub) == {
        p.name for p in (*published.glob("*.json"), *published.glob("model-*"))
    }


def test_planning_downloads_only_the_config_and_loading_then_fetches_the_rest(hub, tmp_path):
    plan_model("us/tiny", EngineOptions(download_dir=tmp_path), profile="h100")
    assert downloads(hub) == {"config.json"}
    assert fetch(tmp_path) == ("main", 257, 21)


@pytest.mark.parametrize("revision", ["v2", COMMITS["v2"]])
def test_a_revision_is_fetched_and_then_starts_with_no_network(hub, tmp_path, revision):
    assert (fetch(tmp_path)[0], fetch(tmp_path, revision=revision)[0]) == ("main", "v2")
    go_offline(hub)
    assert (fetch(tmp_path)[0], fetch(tmp_path, revision=revision)[0]) == ("main", "v2")


def test_a_whole_cache_asks_nothing_and_one_that_lacks_a_setting_is_filled(hub, tmp_path):
    fetch(tmp_path)
    hub.requests.clear()
    fetch(tmp_path)
    assert hub.requests == []
    next(tmp_path.glob("*/snapshots/*/tokenizer_config.json")).unlink()
    assert fetch(tmp_path) == ("main", 257, 21)


def test_an_interrupted_download_is_completed(hub, tmp_path):
    fetch(tmp_path)
    max(tmp_path.glob("*/snapshots/*/model-*")).unlink()
    assert fetch(tmp_path) == ("main", 257, 21)


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("us/gated", None, "is gated.*HF_TOKEN"),
        ("us/unknown", None, "no such model"),
        ("us/tiny", "v9", "no revision v9"),
        ("not a name", None, "neither a folder nor a hub name"),
    ],
)
def test_a_model_that_cannot_be_had_is_refused_with_the_cause(hub, tmp_path, name, revision, cause):
    with pytest.raises(HexinferError, match=cause):
        fetch(tmp_path, name, revision)


def test_with_no_network_an_uncached_model_is_refused(hub, tmp_path):
    go_offline(hub)
    with pytest.raises(HexinferError, match=r"not in the cache.*network"):
        fetch(tmp_path)
