"""Which files hold a model's weights."""

from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from ....domain.checks import brief
from ....domain.errors import HexinferError
from . import folder as files

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_CHOICE = "transformers_weights"


class WeightFiles(NamedTuple):
    shards: list[str]
    shard_of: dict[str, str]
    """What the index says of each tensor. Empty for a single file."""


def files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir()}


def entry_file(folder: Path, present: Collection[str], model: str) -> str:
    """The one weights file, or else the index of the shards."""
    config = files.read_json(folder / files.CONFIG)
    if config.has(_CHOICE):
        name = inside(config.text(_CHOICE), f"{config.source}: {_CHOICE}")
        if not (name.endswith(".safetensors") or is_index(name)):
            raise HexinferError(
                f"{config.source}: {_CHOICE} is {brief(name)}. "
                "Name a .safetensors file or a .safetensors.index.json."
            )
        return name
    for name in (_WEIGHTS, _INDEX):
        if name in present:
            return name
    others = [name for name in present if name.endswith((".bin", ".pt", ".pth"))]
    found = f" {min(others)} is in a format that hexinfer does not read." if others else ""
    cure = files.gguf_cure(model, present) or (
        "Use a copy saved as safetensors, or --load-format dummy for random weights."
    )
    raise HexinferError(f"{model} has neither {_WEIGHTS} nor {_INDEX}.{found} {cure}")


def is_index(name: str) -> bool:
    return name.endswith(".safetensors.index.json")


def weight_files(folder: Path, entry: str) -> WeightFiles:
    """The one file, or else the shards that the index names, and nothing else beside them."""
    if not is_index(entry):
        return WeightFiles([entry], {})
    if not (folder / entry).exists():
        raise HexinferError(f"The index {folder / entry} is missing. Fetch it again.")
    weight_map = files.read_json(folder / entry).section("weight_map")
    shard_of = {tensor: weight_map.text(tensor) for tensor in weight_map}
    return WeightFiles([inside(name, entry) for name in sorted({*shard_of.values()})], shard_of)


def inside(name: str, source: str) -> str:
    path = PureWindowsPath(name)  # it knows both separators, and drives
    if path.anchor or ".." in path.parts:
        raise HexinferError(
            f"{source} names {name}, outside the model's folder. Move the file in, and name it so."
        )
    return name
