"""Places in a grammar: llguidance's own, and the better of two."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.errors import RequestError
from ...ports import Matcher
from .custom_input import InputMatcher
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_REASON_LENGTH = 400


@attrs.define
class GrammarMatcher:
    _matcher: LLMatcher
    _vocabulary: Vocabulary
    _ends: int
    _inputs: Mapping[str, InputMatcher] = attrs.Factory(dict)
    """At the start of each custom tool's input, by the name of the capture that its call makes."""
    _input: InputMatcher | None = None
    _tokens: list[int] = attrs.Factory(list)
    allowed: int = 0
    accepting: bool = False
    complete: bool = False

    def advance(self, token: int) -> None:
        taken = [token] if self._input is None else self._input.advance(token)
        if taken:
            self._input = None
            self._matcher.consume_tokens(taken)
            self._tokens += taken
        self.compute_mask()

    def compute_mask(self) -> None:
        matcher, vocabulary = self._matcher, self._vocabulary
        mask = 0 if self._input else int.from_bytes(matcher.compute_bitmask(), "little")
        if mask >> vocabulary.input & 1:
            self._input = self._called_input().copy()
        text = (self._input.mask(matcher) if self._input else mask) & vocabulary.usable
        # llguidance never raises: it stays in an error state, in which it allows its end token.
        for each in (matcher, self._input.inner) if self._input else (matcher,):
            if each.is_error():
                raise refusal(each.get_error())
        self.accepting = matcher.is_accepting()
        self.complete = self.accepting and not text
        self.allowed = text | self._ends if self.accepting else text

    def accepts_without(self, tail: str) -> bool:
        if self._input:
            return False
        index, dropped = self._vocabulary.index, tail.encode()
        recent, count = b"", 0
        while count < len(self._tokens) and (dropped not in recent or _starts_midway(recent)):
            count += 1
            recent = index.decode_bytes([self._tokens[-count]]) + recent
        kept = index.greedy_tokenize(recent[: recent.rfind(dropped)].decode(errors="replace"))
        matcher = self._matcher.deep_copy()
        if matcher.rollback(count) and matcher.validate_tokens(kept) == len(kept):
            return matcher.consume_tokens(kept) and matcher.is_accepting()
        return False

    def copy(self) -> Matcher:
        return attrs.evolve(
            self,
            matcher=self._matcher.deep_copy(),
            input=self._input and self._input.copy(),
            tokens=self._tokens.copy(),
        )

    def _called_input(self) -> InputMatcher:
        captures = [name for name, _ in self._matcher.get_captures() if name in self._inputs]
        return self._inputs[captures[-1]]


@attrs.define
class EitherMatcher:
    """llguidance's lexer never backtracks, so two grammars that may begin alike are kept apart."""

    _matchers: Sequence[Matcher]

    @property
    def allowed(self) -> int:
        return self._matchers[0].allowed | self._matchers[-1].allowed

    @property
    def complete(self) -> bool:
        return all(each.complete for each in self._matchers)

    @property
    def accepting(self) -> bool:
        return any(each.accepting for each in self._matchers)

    def accepts_without(self, tail: str) -> bool:
        return any(each.accepts_without(tail) for each in self._matchers)

    def advance(self, token: int) -> None:
        self._matchers = [each for each in self._matchers if each.allowed >> token & 1]
        for each in self._matchers:
            each.advance(token)

    def copy(self) -> Matcher:
        return EitherMatcher([each.copy() for each in self._matchers])


def refusal(reason: str) -> RequestError:
    reason = reason.replace("<non-verbose/>", "").strip()[:_REASON_LENGTH]
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    return RequestError(f"The structured output cannot be enforced; mend or simplify it: {reason}")


def _starts_midway(text: bytes) -> bool:
    return b"\x80" <= text < b"\xc0"
