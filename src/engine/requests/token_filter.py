"""The tokens that an answer may take next, as the bits of an integer."""

from collections.abc import Collection, Sequence

import attrs

from ...ports import Matcher


@attrs.frozen
class TokenFilter:
    """A request's `allowed_token_ids`, `bad_words` and grammar, together."""

    allowed: int
    bad_words: Collection[tuple[int, ...]]
    matcher: Matcher | None

    @property
    def follows_tokens(self) -> bool:
        return self.matcher is not None or bool(self.bad_words)

    def copy(self) -> "TokenFilter":
        return attrs.evolve(self, matcher=self.matcher and self.matcher.copy())

    def mask(self, tokens: Sequence[int], completion_start: int) -> int:
        mask = self.allowed if self.matcher is None else self.allowed & self.matcher.allowed
        for *beginning, last in self.bad_words:
            if list(tokens[max(completion_start, len(tokens) - len(beginning)) :]) == beginning:
                mask &= ~(1 << last)
        return mask


def token_bits(tokens: Collection[int]) -> int:
    bits = bytearray(max(tokens) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")
