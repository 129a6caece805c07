"""Which of a model's files matter, and reading the small ones."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
CHAT_TEMPLATE = "chat_template.jinja"
MORE_CHAT_TEMPLATES = "additional_chat_templates"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"

SETTINGS = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE)


def read_json(path: Path) -> Fields:
    """An absent file reads as an empty object."""
    try:
        return Fields(json.loads(path.read_bytes()) if path.exists() else {}, path.name)
    except (OSError, ValueError, RecursionError) as error:
        raise HexinferError(f"Cannot read {path}: {error}. Mend it or fetch it again.") from None


def files_in(folder: Path) -> set[str]:
    return {path.name for path in folder.iterdir() if path.exists()}


def weight_files(folder: Path, present: Collection[str], model: str) -> list[str]:
    """The one file, or else the shards that the index names, and nothing else beside them."""
    if WEIGHTS in present:
        return [WEIGHTS]
    if WEIGHTS_INDEX not in present:
        others = [name for name in present if name.endswith((".bin", ".pt", ".pth", ".gguf"))]
        found = f" {min(others)} is in a format that hexinfer does not read." if others else ""
        raise HexinferError(
            f"{model} has neither {WEIGHTS} nor {WEIGHTS_INDEX}.{found} "
            "Use a copy saved as safetensors, or --load-format dummy for random weights."
        )
    weight_map = read_json(folder / WEIGHTS_INDEX).section("weight_map")
    shards = sorted({weight_map.text(tensor) for tensor in weight_map})
    for shard in map(PurePosixPath, shards):
        if shard.is_absolute() or ".." in shard.parts:
            raise HexinferError(f"{WEIGHTS_INDEX} names {shard}, outside the model's folder.")
    return shards
