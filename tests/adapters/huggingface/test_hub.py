"""Fetching from a hub, through the real client, against a small one on loopback."""

import shutil

import huggingface_hub.constants
import huggingface_hub.file_download
import numpy
import pytest
from safetensors.numpy import save_file

from hexinfer import EngineOptions, HexinferError
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.wiring import plan_model
from support.hub import COMMITS, go_offline, serve_hub
from support.models import edit_json, save_byte_tokenizer
from support.shards import save_shards


@pytest.fixture
def folders(tmp_path_factory):
    folders = {}
    for revision, commit in COMMITS.items():
        folder = folders[commit] = tmp_path_factory.mktemp(revision)
        save_shards(folder, {"model-1.safetensors": {"a": 1}, "model-2.safetensors": {"b": 2}})
        (folder / "generation_config.json").write_text('{"eos_token_id": [257, 3]}')
        save_byte_tokenizer(folder)
        edit_json(folder / "config.json", published_as=revision)
        for name in ("consolidated.safetensors", "pytorch_model.bin", "modeling_ours.py"):
            (folder / name).write_text("not to be fetched")
    return folders


@pytest.fixture
def hub(folders, monkeypatch):
    with serve_hub(folders, monkeypatch) as server:
        yield server


def fetch(cache, name="us/tiny", revision=None):
    model = HuggingFaceModel(name, revision, str(cache))
    return model.config()["published_as"], model.tokenizer().end_id, len(model.checkpoint().names)


def downloads(hub):
    return {file for method, file in hub.requests if method == "GET" and file}


def test_only_the_settings_and_the_indexed_shards_are_downloaded(hub, tmp_path):
    assert fetch(tmp_path) == ("main", 257, 2)
    published = hub.published
    assert downloads(hub) == {
        p.name for p in (*published.glob("*.json"), *published.glob("model-*"))
    }


def test_planning_downloads_only_the_config_and_loading_then_fetches_the_rest(hub, tmp_path):
    plan_model("us/tiny", EngineOptions(download_dir=tmp_path), profile="h100")
    assert downloads(hub) == {"config.json"}
    assert fetch(tmp_path) == ("main", 257, 2)


def test_an_unnamed_dtype_is_read_from_a_header_with_no_download_and_then_offline(hub, tmp_path):
    save_file({"a.weight": numpy.ones(4, "float16")}, hub.published / "model-1.safetensors")
    quantised = {"quant_method": "fp8"}
    edit_json(hub.published / "config.json", ["dtype"], quantization_config=quantised)
    assert HuggingFaceModel("us/tiny", None, str(tmp_path)).config()["dtype"] == "float16"
    assert downloads(hub) == {"config.json", "model.safetensors.index.json"}
    fetch(tmp_path)
    go_offline(hub)
    assert HuggingFaceModel("us/tiny", None, str(tmp_path)).config()["dtype"] == "float16"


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
    assert fetch(tmp_path) == ("main", 257, 2)


def test_an_interrupted_download_is_completed(hub, tmp_path):
    fetch(tmp_path)
    max(tmp_path.glob("*/snapshots/*/model-*")).unlink()
    assert fetch(tmp_path) == ("main", 257, 2)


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


def opened(cache):
    return HuggingFaceModel("us/tiny", None, str(cache))


def forget(cache, name):
    """As if another program had fetched the rest."""
    path = next(cache.glob("*/snapshots/*")) / name
    path.resolve().unlink()
    path.unlink()


def greeting(model):
    messages = [{"role": "user", "content": "hi"}]
    return model.tokenizer().render_chat(messages, template=None, variables={})


@pytest.mark.parametrize("failing", ["listing", "generation_config.json"])
@pytest.mark.parametrize("status", [401, 404, 429, 503])
def test_a_setting_that_cannot_be_fetched_is_refused_by_name_until_it_can(
    hub, tmp_path, failing, status
):
    fetch(tmp_path)
    forget(tmp_path, "generation_config.json")
    hub.faults[failing] = status
    for _ in range(2):
        with pytest.raises(HexinferError, match=r"lacks generation_config\.json.*HF_HUB_OFFLINE=1"):
            opened(tmp_path).generation_config()
    hub.faults.clear()
    assert opened(tmp_path).generation_config()["eos_token_id"] == [257, 3]


@pytest.mark.parametrize(
    "name",
    [
        "tokenizer.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "chat_template.jinja",
        "chat_template.json",
        "processor_config.json",
        "model.safetensors.index.json",
        "model-2.safetensors",
    ],
)
def test_with_no_network_a_cache_that_lacks_any_file_is_refused(hub, tmp_path, name):
    edit_json(hub.published / "tokenizer_config.json", drop=["chat_template"])
    if not (hub.published / name).exists():
        (hub.published / name).write_text("{}")
    fetch(tmp_path)
    forget(tmp_path, name)
    go_offline(hub)
    with pytest.raises(HexinferError, match=f"lacks {'weights' if 'model' in name else name}"):
        fetch(tmp_path)


def test_a_named_template_that_cannot_be_fetched_is_refused_until_it_can(hub, tmp_path):
    name = "additional_chat_templates/tool_use.jinja"
    (hub.published / name).parent.mkdir()
    (hub.published / name).write_text("tooled")
    hub.faults[name] = 403
    with pytest.raises(HexinferError, match=name):
        fetch(tmp_path)
    hub.faults.clear()
    messages = [{"role": "user", "content": "hi"}]
    tokenizer = opened(tmp_path).tokenizer()
    assert tokenizer.render_chat(messages, template="tool_use", variables={}) == "tooled"


def test_in_offline_mode_a_model_starts_and_says_what_it_lacks(hub, tmp_path, monkeypatch, caplog):
    fetch(tmp_path)
    forget(tmp_path, "generation_config.json")
    hub.requests.clear()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert (fetch(tmp_path), hub.requests) == (("main", 257, 2), [])
    (note,) = caplog.messages
    assert "hub: generation_config.json." in note


def test_a_file_that_would_not_be_read_is_not_asked_about(hub, tmp_path):
    (hub.published / "chat_template.jinja").write_text("ours")
    edit_json(hub.published / "tokenizer_config.json", added_tokens_decoder={})
    fetch(tmp_path)
    shutil.rmtree(next(tmp_path.glob("*/.no_exist")))
    go_offline(hub)
    assert greeting(opened(tmp_path)) == "ours"


def test_cached_settings_need_no_network_though_the_weights_were_never_fetched(hub, tmp_path):
    opened(tmp_path).tokenizer()
    go_offline(hub)
    assert opened(tmp_path).tokenizer().end_id == 257


@pytest.mark.parametrize("name", ["chat_template.json", "processor_config.json"])
def test_a_processors_chat_template_serves_a_tokenizer_that_has_none(hub, tmp_path, name):
    (hub.published / name).write_text('{"chat_template": "seen: {{ messages[0].content }}"}')
    assert greeting(opened(tmp_path / "own")) == "<s>[user]hi</s>"
    edit_json(hub.published / "tokenizer_config.json", drop=["chat_template"])
    assert greeting(opened(tmp_path / "none")) == "seen: hi"


@pytest.mark.parametrize("name", ["other.safetensors", "v2/other.safetensors.index.json"])
def test_only_the_weights_that_the_config_names_are_downloaded(hub, tmp_path, name):
    (hub.published / "v2").mkdir()
    save_shards(
        hub.published, {"other.safetensors": {"c": 3}}, index="v2/other.safetensors.index.json"
    )
    edit_json(hub.published / "config.json", transformers_weights=name)
    assert list(opened(tmp_path).checkpoint().names) == ["c"]
    assert {file for file in downloads(hub) if "safetensors" in file} == {name, "other.safetensors"}
    go_offline(hub)
    assert list(opened(tmp_path).checkpoint().names) == ["c"]


@pytest.mark.parametrize(
    ("name", "cause"), [("../a.safetensors", "outside"), ("b.safetensors", "no such file")]
)
def test_named_weights_that_are_not_the_models_are_never_asked_for(hub, tmp_path, name, cause):
    edit_json(hub.published / "config.json", transformers_weights=name)
    with pytest.raises(HexinferError, match=cause):
        fetch(tmp_path)
    assert not [file for _, file in hub.requests if "safetensors" in file]
