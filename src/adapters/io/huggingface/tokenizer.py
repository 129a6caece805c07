"""The tokenizer port, over `tokenizer.json`."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ....domain.json_fields import Fields
from ....ports import Message
from . import folder as files
from .chat_template import ChatTemplates
from .tokenizer_file import read_tokenizer

# Byte-level BPE writes a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class HuggingFaceTokenizer:
    def __init__(self, folder: Path) -> None:
        config = files.read_json(folder / files.TOKENIZER_CONFIG)
        self._tokenizer = read_tokenizer(folder / files.TOKENIZER, config)
        named, old = (
            _named_tokens(config),
            _named_tokens(files.read_json(folder / files.SPECIAL_TOKENS)),
        )
        # As in transformers, the older file counts for less once the config lists added tokens.
        named = old | named if config.has("added_tokens_decoder") else named | old
        added = self._tokenizer.get_added_tokens_decoder()
        ids = {name: self._tokenizer.token_to_id(text) for name, text in named.items()}
        self.vocabulary: int = max(
            self._tokenizer.get_vocab_size(with_added_tokens=False), max(added, default=0) + 1
        )
        self.special_ids = frozenset(
            [token for token, entry in added.items() if entry.special]
            + [token for token in ids.values() if token is not None]
        )
        self.end_id: int | None = ids.get("eos_token")
        self._templates = ChatTemplates(folder, config, named)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # Of the library's ways to encode, only the batch ones release the GIL.
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        if not add_special_tokens:
            return ids
        before, after = self._wrapping
        if ids[: len(before)] != before:
            ids = before + ids
        return ids if ids[len(ids) - len(after) :] == after else ids + after

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def render_chat(
        self, messages: Sequence[Message], *, template: str | None, variables: Mapping[str, object]
    ) -> str:
        return self._templates.render(messages, template, variables)

    def definition(self) -> str:
        definition: str = self._tokenizer.to_str()
        return definition

    def piece(self, token: int) -> str:
        return self._tokenizer.id_to_token(token) or ""

    def fragment(self, token: int) -> bytes:
        piece = self.piece(token)
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return bytes(map(_BYTES.__getitem__, piece)) if {*piece} <= {*_BYTES} else piece.encode()

    @functools.cached_property
    def _wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        encoding = self._tokenizer.encode("a", add_special_tokens=True)
        own = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])


def _named_tokens(config: Fields) -> dict[str, str]:
    """`bos_token` and the like, which transformers writes as a string or as an object."""
    entries = {name: value for name, value in config.items() if name.endswith("_token")}
    texts = {n: v.get("content") if isinstance(v, Mapping) else v for n, v in entries.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}
