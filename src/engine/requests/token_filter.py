"""The tokens that an answer may take next, as the bits of an integer."""

from collections.abc import Collection

import attrs

from ...ports import Matcher
from .bad_words import BadWords
from .thinking_budget import ThinkingBudget


@attrs.frozen(eq=False)
class TokenFilter:
    """A request's `allowed_token_ids`, `bad_words`, grammar and thinking budget, together."""

    allowed: int
    """Without the tokens that hold a whole bad word."""
    bad_words: BadWords | None
    matcher: Matcher | None
    budget: ThinkingBudget | None
    allows_all: bool

    @property
    def follows_tokens(self) -> bool:
        return bool(self.matcher or self.bad_words or self.budget)

    @property
    def may_force(self) -> bool:
        return bool(self.matcher or self.budget)

    def copy(self) -> "TokenFilter":
        words, matcher, budget = self.bad_words, self.matcher, self.budget
        return TokenFilter(
            self.allowed,
            words and words.copy(),
            matcher and matcher.copy(),
            budget and budget.copy(),
            self.allows_all,
        )

    def advance(self, token: int, *, matcher: bool = True) -> None:
        """Raises `RequestError` if the grammar cannot follow."""
        if self.bad_words:
            self.bad_words.advance(token)
        if self.budget:
            self.budget.advance(token)
        if matcher and self.matcher:
            self.matcher.advance(token)

    def mask(self) -> int:
        mask = self.allowed if self.matcher is None else self.allowed & self.matcher.allowed
        if self.bad_words and (banned := self.bad_words.completing()):
            mask ^= mask & banned
        # A grammar may first want the rest of a character.
        return (self.budget and mask & self.budget.forced()) or mask

    def packed_mask(self) -> bytes | memoryview | None:
        """Where the grammar alone decides. Making an integer of its mask would cost more."""
        if self.matcher and self.allows_all and not (self.budget and self.budget.forced()):
            return self.matcher.packed
        return None


def token_bits(tokens: Collection[int]) -> int:
    bits = bytearray(max(tokens, default=0) // 8 + 1)
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return int.from_bytes(bits, "little")
