"""A tokenizer's vocabulary, indexed for llguidance."""

import functools
import json
from types import SimpleNamespace

from ...domain.checks import brief
from ...ports import OpenTokenizer

_SPECIAL_PREFIX = b"\xff"


class Vocabulary:
    """Two ids past the model's are llguidance's end, and the place of a custom tool's input.

    A model's own end token would not do, because it may also be plain text. With `markup`, the
    special tokens that occur in it are read as their text, just as the reply's parser reads them.
    """

    def __init__(self, tokenizer: OpenTokenizer, markup: str | None = None) -> None:
        from llguidance import LLTokenizer, TokenizerWrapper

        definition, size = json.loads(tokenizer.definition()), tokenizer.vocabulary
        self.end, self.input = size, size + 1
        # A letter that doubles as a special token, as "!" pads, has no other spelling.
        added = [
            entry | {"special": entry["special"] and len(entry["content"]) > 1}
            for entry in definition.get("added_tokens", [])
        ]
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        ours = [
            {"id": token, "content": f"<|hexinfer_{token}|>", "special": True, **plain}
            for token in (self.end, self.input)
        ]
        extended = json.dumps(definition | {"added_tokens": [*added, *ours]})
        self.index = LLTokenizer(extended, eos_token=self.end)
        self.mask_bytes = -(-(size + 2) // 32) * 4
        self.unusable = [self.end, self.input]
        self.special: dict[str, int] = {}
        """The tokens that llguidance does not read as text, by their spelling."""
        for entry in added:
            token, text = entry["id"], self.index.decode_str([entry["id"]])
            if self.index.is_special_token(token):
                if markup is None or (entry["special"] and text not in markup):
                    self.special[tokenizer.decode([token])] = token
            elif tokenizer.decode([token, token]) not in (text * 2, (text * 2).removeprefix(" ")):
                self.unusable.append(token)  # the grammar and the answer would read it differently
        if markup is not None:
            self.index = LLTokenizer(TokenizerWrapper(self._respelled()))

    @functools.cached_property
    def spellings(self) -> list[bytes]:
        """Of the model's tokens. A special one's is empty."""
        special, decode = set(self.special.values()), self.index.decode_bytes
        return [b"" if token in special else decode([token]) for token in range(self.end)]

    def bytewise(self, text: bytes) -> list[int]:
        """A token for each byte. A byte that has none gets one that no grammar allows."""
        return [self._single_bytes.get(byte, self.input) for byte in text]

    def check_spelling(self, text: str) -> None:
        if self.index.decode_str(self.index.greedy_tokenize(text)) != text:
            raise ValueError(f"the model's vocabulary cannot spell {brief(text)}")

    @functools.cached_property
    def _single_bytes(self) -> dict[int, int]:
        return {text[0]: token for token, text in enumerate(self.spellings) if len(text) == 1}

    def _respelled(self) -> object:
        class Source(SimpleNamespace):
            __call__ = self.index.tokenize_bytes

        spellings = enumerate([*self.spellings, b"", b""])
        tokens = [text or _SPECIAL_PREFIX + b"<[%d]>" % token for token, text in spellings]
        return Source(tokens=tokens, eos_token_id=self.end, bos_token_id=None)
