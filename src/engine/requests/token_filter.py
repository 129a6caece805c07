"""The tokens that an answer may take next, as the bits of an integer."""

from collections.abc import Collection

import attrs

from ...ports import Matcher
from .bad_words import BadWords
from .thinking_budget import ThinkingBudget


@attrs.frozen
class TokenFilter:
    """A request's `allowed_token_ids`, `bad_words`, grammar and thinking budget, together."""

    allowed: int
    bad_words: BadWords | None
    matcher: Matcher | None
    budget: ThinkingBudget | None

    @property
    def follows_tokens(self) -> bool:
        return bool(self.matcher or self.bad_words or self.budget)

    def copy(self) -> "TokenFilter":
        words, matcher, budget = self.bad_words, self.matcher, self.budget
        return TokenFilter(
            self.allowed,
            words and words.copy(),
            matcher and matcher.copy(),
            budget and budget.copy(),
        )

    def advance(self, token: int) -> None:
        """Raises `RequestError` if the grammar cannot follow."""
        for part in (self.bad_words, self.budget, self.matcher):
            if part:
                part.advance(token)

    def mask(self) -> int:
        mask = self.allowed if self.matcher is None else self.allowed & self.matcher.allowed
        mask = mask if self.bad_words is None else mask & ~self.bad_words.banned()
        # A grammar may first want the rest of a character.
        return (self.budget and mask & self.budget.forced()) or mask


def token_bits(tokens: Collection[int]) -> int:
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")
