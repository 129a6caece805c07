"""A file's tokens, and which of them have a role."""

from enum import IntEnum
from typing import TypeVar

from ....domain.checks import whole_number
from ....domain.json_fields import Fields

Number = TypeVar("Number", int, float)

# No file has generation_config.json's list, so the tokens that end a turn are known by name.
_ENDINGS = {
    *("<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>"),
    *("<|return|>", "<|call|>", "<end_of_turn>", "<turn|>", "<eos>", "<end_of_utterance>"),
}
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding", "sep": "seperator"}


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Vocabulary:
    def __init__(self, keys: Fields) -> None:
        """`keys` are those of `tokenizer.ggml`."""
        self.keys, self.tokens = keys, keys.texts("tokens")
        self.kinds = self.each("token_type", int, Kind.NORMAL)
        self.named = {
            f"{ours}_token": self.tokens[token]
            for ours, theirs in _ROLES.items()
            if (token := self._id(theirs)) is not None
        }
        """The texts of `bos_token` and the like."""

    def each(self, key: str, kind: type[Number], default: Number) -> list[Number]:
        """A number for each token."""
        values = self.keys.get(key, [default] * len(self.tokens))
        if not isinstance(values, list) or len(values) != len(self.tokens):
            raise self.keys.refusal(key, f"must list {len(self.tokens)} numbers")
        if values and not isinstance(values[0], kind):  # an array has one type
            raise self.keys.refusal(key, f"must list {kind.__name__}s")
        return values

    def end_ids(self) -> list[int]:
        found = {
            text: token
            for token, text in enumerate(self.tokens)
            if text in _ENDINGS and self.kinds[token] != Kind.NORMAL
        }
        if "<|return|>" in found:  # in that format it ends a message, and not the turn
            found.pop("<|end|>", None)
        ids = (*map(self._id, ("eos", "eot", "eom")), *found.values())
        return [token for token in dict.fromkeys(ids) if token is not None]

    def _id(self, role: str) -> int | None:
        key = f"{role}_token_id"
        # Some converters write -1 for none, as an unsigned number.
        if not self.tokens or self.keys.raw(key) in (None, -1, 2**32 - 1):
            return None
        return whole_number(f"{self.keys.source}: {key}", self.keys[key], 0, len(self.tokens) - 1)
