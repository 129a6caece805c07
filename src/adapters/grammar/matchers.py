"""Places in a grammar: llguidance's own, and the better of two."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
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
    inner: LLMatcher
    _vocabulary: Vocabulary
    _ends: Collection[int]
    _inputs: Mapping[str, InputMatcher] = attrs.Factory(dict)
    """At the start of each custom tool's input, by the name of the capture that its call makes."""
    _input: InputMatcher | None = None
    _tokens: list[int] = attrs.Factory(list)
    packed: bytes | memoryview = b""
    _allowed: int | None = None
    accepting: bool = False
    complete: bool = False

    @property
    def allowed(self) -> int:
        if self._allowed is None:
            self._allowed = int.from_bytes(self.packed, "little")
        return self._allowed

    @property
    def in_input(self) -> bool:
        return self._input is not None

    @property
    def mask_bytes(self) -> int:
        return self._vocabulary.mask_bytes

    def advance(self, token: int) -> None:
        taken = [token] if self._input is None else self._input.advance(token)
        if taken:
            self._input = None
            self.inner.consume_tokens(taken)
            self._tokens += taken
        self.compute_mask()

    def advanced(self, token: int, mask: memoryview) -> None:
        """In place of `advance`, outside an input: `inner` has taken the token, and gave `mask`."""
        self._tokens.append(token)
        self._take_mask(mask)

    def compute_mask(self) -> None:
        mask = bytearray(self.mask_bytes if self._input else self.inner.compute_bitmask())
        self._take_mask(memoryview(mask))

    def _take_mask(self, mask: memoryview) -> None:
        matcher, vocabulary = self.inner, self._vocabulary
        if mask[vocabulary.input >> 3] >> (vocabulary.input & 7) & 1:
            self._input = self._called_input().copy()
        if self._input:
            mask[:] = self._input.mask(matcher).to_bytes(len(mask), "little")
        # llguidance never raises: it stays in an error state, in which it allows its end token.
        for each in (matcher, self._input.inner) if self._input else (matcher,):
            if each.is_error():
                raise refusal(each.get_error())
        for token in vocabulary.unusable:
            mask[token >> 3] &= ~(1 << (token & 7))
        self.accepting, self.complete = matcher.is_accepting(), False
        if self.accepting:
            # A stop token may lie past the tokenizer's, in a model's padding.
            text = bytearray(mask).ljust(max(self._ends) // 8 + 1, b"\0")
            self.complete, mask = text == bytes(len(text)), memoryview(text)
            for token in self._ends:
                mask[token >> 3] |= 1 << (token & 7)
        self.packed, self._allowed = mask, None

    def accepts_without(self, tail: str) -> bool:
        if self._input:
            return False
        index, dropped = self._vocabulary.index, tail.encode()
        recent, count = b"", 0
        while count < len(self._tokens) and (dropped not in recent or _starts_midway(recent)):
            count += 1
            recent = index.decode_bytes([self._tokens[-count]]) + recent
        kept = index.greedy_tokenize(recent[: recent.rfind(dropped)].decode(errors="replace"))
        matcher = self.inner.deep_copy()
        if matcher.rollback(count) and matcher.validate_tokens(kept) == len(kept):
            return matcher.consume_tokens(kept) and matcher.is_accepting()
        return False

    def copy(self) -> Matcher:
        return attrs.evolve(
            self,
            inner=self.inner.deep_copy(),
            input=self._input and self._input.copy(),
            tokens=self._tokens.copy(),
        )

    def _called_input(self) -> InputMatcher:
        captures = [name for name, _ in self.inner.get_captures() if name in self._inputs]
        return self._inputs[captures[-1]]


@attrs.define
class EitherMatcher:
    """llguidance's lexer never backtracks, so two grammars that may begin alike are kept apart."""

    _matchers: Sequence[Matcher]

    @property
    def allowed(self) -> int:
        return self._matchers[0].allowed | self._matchers[-1].allowed

    @property
    def packed(self) -> bytes | memoryview:
        if len(self._matchers) == 1:
            return self._matchers[0].packed
        allowed = self.allowed
        return allowed.to_bytes(-(-allowed.bit_length() // 8), "little")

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
