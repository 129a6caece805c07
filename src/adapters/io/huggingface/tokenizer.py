"""The tokenizer port, over the `tokenizers` library."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

from tokenizers import Tokenizer, decoders

from ....domain.errors import RequestError
from ....domain.json_fields import Fields
from ....ports import Message
from . import folder as files
from .chat_template import ChatTemplates, read_templates
from .control_tokens import ControlTokens
from .tokenizer_file import encode, read_tokenizer

# Byte-level BPE writes a printable byte as itself, and the others as the letters from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTES = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + place): byte for place, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class FastTokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        named: Mapping[str, str],
        templates: ChatTemplates,
        control: ControlTokens | None = None,
    ) -> None:
        """`named` has the texts of `bos_token` and the like."""
        self._tokenizer, self._templates, self._control = tokenizer, templates, control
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
        self._fill_token = named.get("fill_token")
        self.token_text: Callable[[int], str] | None = None
        if isinstance(tokenizer.decoder, decoders.ByteLevel):
            self.token_text = functools.cache(
                lambda token: tokenizer.decode([token], skip_special_tokens=False)
            )

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        if self._fill_token and self._fill_token in text:
            raise RequestError(
                f"Infilling by the tokenizer's fill_token, {self._fill_token}, is not supported. "
                "Write the prompt with the model's prefix, suffix and middle tokens."
            )
        ids = self._control.encode(text) if self._control else encode(self._tokenizer, text)
        if not add_special_tokens:
            return ids
        before, after = self.wrapping
        if ids[: len(before)] != before:
            ids = before + ids
        return ids if ids[len(ids) - len(after) :] == after else ids + after

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids for each in encoded]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def render_chat(
        self, messages: Sequence[Message], *, template: str | None, variables: Mapping[str, object]
    ) -> str:
        if self._control:
            source = self._templates.source(template, has_tools=variables.get("tools") is not None)
            messages = cast(Sequence[Message], self._control.bracket(messages, source))
            variables = cast(Mapping[str, object], self._control.bracket(variables, source))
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
    def wrapping(self) -> tuple[list[int], list[int]]:
        encoding = self._tokenizer.encode("a", add_special_tokens=True)
        own = [place for place, added in enumerate(encoding.special_tokens_mask) if not added]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else (encoding.ids, [])

    @functools.cached_property
    def pair_wrapping(self) -> tuple[list[int], list[int], list[int], bool]:
        (length,) = map(len, self.encode_batch(["a"]))
        pair = self._tokenizer.encode("a", "a", add_special_tokens=True)
        own = [place for place, added in enumerate(pair.special_tokens_mask) if not added]
        ids, second = pair.ids, own[length]
        return ids[: own[0]], ids[own[0] + length : second], ids[own[-1] + 1 :], any(pair.type_ids)


def folder_tokenizer(folder: Path) -> FastTokenizer:
    config = files.read_json(folder / files.TOKENIZER_CONFIG)
    tokenizer, named = read_tokenizer(folder, config)
    templates = ChatTemplates(read_templates(folder, _template_holder(folder, config)), named)
    sanitizes = config.flag("sanitize_control_tokens", False)
    control = ControlTokens(tokenizer, config) if sanitizes else None
    return FastTokenizer(tokenizer, named, templates, control)


def _template_holder(folder: Path, config: Fields) -> Fields:
    """A multimodal model may keep its chat template with its processor alone."""
    if files.has_chat_template(folder, config):
        return config
    holders = (files.read_json(folder / name) for name in files.PROCESSOR_FILES)
    return next((holder for holder in holders if holder.has("chat_template")), config)
