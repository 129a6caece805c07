"""The tokens that an answer may take next, as the bits of an integer."""

from collections.abc import Collection

import attrs

from ...ports import Matcher
from .bad_words import BadWords


@attrs.frozen
class TokenFilter:
    """A request's `allowed_token_ids`, `bad_words` and grammar, together."""

    allowed: int
    bad_words: BadWords | None
    matcher: Matcher | None

    @property
    def follows_tokens(self) -> bool:
        return self.matcher is not None or self.bad_words is not None

    def copy(self) -> "TokenFilter":
        words, matcher = self.bad_words, self.matcher
        return TokenFilter(self.allowed, words and words.copy(), matcher and matcher.copy())

    def mask(self) -> int:
        mask = self.allowed if self.matcher is None else self.allowed & self.matcher.allowed
        return mask if self.bad_words is None else mask & ~self.bad_words.banned()


def token_bits(tokens: Collection[int]) -> int:
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")
