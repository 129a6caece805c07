"""Which files of a model's folder are read."""

import shutil
import struct

import pytest

from hexinfer import HexinferError
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.domain import DType
from support.models import edit_json, save_byte_tokenizer
from support.shards import save_shards

INDEX = "model.safetensors.index.json"


def numbers(folder):
    checkpoint = HuggingFaceModel(str(folder)).checkpoint()
    return {name: checkpoint.read(name, (1,), DType.FLOAT32).item() for name in checkpoint.names}


def test_a_header_that_is_not_padded_still_gives_aligned_tensors(tmp_path):
    save_shards(tmp_path, {"model.safetensors": {"a": 7.0}})
    stored = (tmp_path / "model.safetensors").read_bytes()
    header, values = stored[8:-4] + b"  ", stored[-4:]
    (tmp_path / "model.safetensors").write_bytes(struct.pack("<Q", len(header)) + header + values)
    tensor = HuggingFaceModel(str(tmp_path)).checkpoint().read("a", (1,), DType.FLOAT32)
    assert (tensor.item(), tensor.data_ptr() % 4) == (7, 0)


@pytest.mark.parametrize(("stale", "fresh"), ["12", "21"])
def test_a_tensor_in_two_shards_comes_from_the_one_that_the_index_names(tmp_path, stale, fresh):
    shards = {f"{stale}.safetensors": {"a": 0, "b": 2}, f"{fresh}.safetensors": {"a": 1}}
    save_shards(tmp_path, shards)
    assert numbers(tmp_path) == {"a": 1, "b": 2}


def test_a_tensor_that_the_index_omits_is_read_only_if_it_has_one_copy(tmp_path):
    shards = {"1.safetensors": {"a": 1, "c": 3}, "2.safetensors": {"b": 2}}
    for second in ({"b": 2}, {"b": 2, "c": 4}):
        save_shards(tmp_path, shards | {"2.safetensors": second})
        edit_json(tmp_path / INDEX, weight_map={"a": "1.safetensors", "b": "2.safetensors"})
        if "c" not in second:
            assert numbers(tmp_path) == {"a": 1, "b": 2, "c": 3}
    with pytest.raises(HexinferError, match=r"c is in 1\.safetensors and 2\.safetensors"):
        numbers(tmp_path)


@pytest.mark.parametrize("name", ["other.safetensors", "other.safetensors.index.json"])
def test_the_weights_that_the_config_names_come_before_the_usual_ones(tmp_path, name):
    save_shards(tmp_path, {"model.safetensors": {"a": 0}})
    save_shards(tmp_path, {"other.safetensors": {"a": 1}}, index="other.safetensors.index.json")
    edit_json(tmp_path / "config.json", transformers_weights=name)
    assert numbers(tmp_path) == {"a": 1}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("../model.safetensors", "transformers_weights.*outside the model's folder"),
        ("..\\model.safetensors", "transformers_weights.*outside the model's folder"),
        ("{}/model.safetensors", "transformers_weights.*outside the model's folder"),
        ("adapter_model.bin", "transformers_weights.*Name a .safetensors file"),
        ("absent.safetensors", "absent.safetensors is missing"),
        ("absent.safetensors.index.json", "absent.safetensors.index.json is missing"),
    ],
)
def test_named_weights_that_are_not_in_the_folder_are_refused(tmp_path, name, cause):
    save_shards(tmp_path, {"model.safetensors": {"a": 0}})
    folder = shutil.copytree(tmp_path, tmp_path / "model")
    edit_json(folder / "config.json", transformers_weights=name.format(tmp_path))
    with pytest.raises(HexinferError, match=cause):
        numbers(folder)


@pytest.mark.parametrize(
    "name", ["generation_config.json", "tokenizer.json", "chat_template.jinja"]
)
def test_a_link_to_a_missing_setting_is_not_taken_for_no_setting(tmp_path, name):
    save_shards(tmp_path, {})
    save_byte_tokenizer(tmp_path)
    (tmp_path / name).unlink(missing_ok=True)
    (tmp_path / name).symlink_to("blobs/gone")
    with pytest.raises(HexinferError, match=f"{name} is a link to a missing file"):
        HuggingFaceModel(str(tmp_path)).tokenizer()
