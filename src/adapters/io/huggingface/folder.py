"""Which of a model's files matter, and reading the small ones."""

import json
from collections.abc import Iterable
from pathlib import Path

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER = "tokenizer.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
SPECIAL_TOKENS = "special_tokens_map.json"
ADDED_TOKENS = "added_tokens.json"
CHAT_TEMPLATE = "chat_template.jinja"
MORE_CHAT_TEMPLATES = "additional_chat_templates"
PROCESSOR = "processor_config.json"
IMAGE_PROCESSOR = "preprocessor_config.json"
PROCESSOR_FILES = (PROCESSOR, "chat_template.json")
"""Where a multimodal model may keep its chat template. The first that has one counts."""

_ALWAYS_READ = (CONFIG, GENERATION_CONFIG, TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE)
SETTINGS = (*_ALWAYS_READ, SPECIAL_TOKENS, ADDED_TOKENS, *PROCESSOR_FILES)


def read_json(path: Path) -> Fields:
    """An absent file reads as an empty object."""
    try:
        return Fields(json.loads(path.read_bytes()) if path.exists() else {}, path.name)
    except (OSError, ValueError, RecursionError) as error:
        raise HexinferError(f"Cannot read {path}: {error}. Mend it or fetch it again.") from None


def settings_read(folder: Path) -> list[str]:
    """The settings that would be read if they were there, given those that are."""
    config = read_json(folder / TOKENIZER_CONFIG)
    return [
        *_ALWAYS_READ,
        *(() if lists_added_tokens(config) else (SPECIAL_TOKENS, ADDED_TOKENS)),
        *(() if has_chat_template(folder, config) else PROCESSOR_FILES),
    ]


def gguf_cure(model: str, present: Iterable[str]) -> str | None:
    """What to say of a folder or repository that has GGUF files in place of the ones wanted."""
    if any(name.endswith(".gguf") for name in present):
        return f"It has GGUF files: name one's type, as in {model}:Q4_K_M."
    return None


def lists_added_tokens(tokenizer_config: Fields) -> bool:
    """If so, transformers reads neither of the two older files of tokens."""
    return tokenizer_config.has("added_tokens_decoder")


def has_chat_template(folder: Path, tokenizer_config: Fields) -> bool:
    """Whether the tokenizer has one of its own, which comes before the processor's."""
    return tokenizer_config.has("chat_template") or (folder / CHAT_TEMPLATE).exists()
