"""Holding a custom tool's input to its own grammar, inside a call that quotes or escapes it.

The call's grammar has one reserved token in the input's place. While it waits there, a matcher of
the tool's grammar sees the input as the tool will: without its escapes, and up to its closing.
"""

from __future__ import annotations

import functools
import re
from typing import TYPE_CHECKING, NamedTuple

import attrs

from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_ESCAPES = dict(zip(b'"\\/bfnrt', (bytes([byte]) for byte in b'"\\/\b\f\n\r\t'), strict=True))
_JSON_BODY = re.compile(rb'(?:[^"\\\x00-\x1f]|\\["\\/bfnrt])*')
# After a lone backslash, longer tokens are many and unlikely.
_LONGEST_AFTER_BACKSLASH = 3


class _Step(NamedTuple):
    text: bytes
    """What is now known to be input."""
    pending: bytes
    """The start of an escape or of the closing. Once `closed`, all that follows the input."""
    closed: bool = False


class Quoting:
    """`closing` ends the input. If it is a double quote, the input has JSON's escapes."""

    def __init__(self, closing: str, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._closing = vocabulary, closing.encode()
        self.escapes = closing == '"'
        self.tokens = functools.cache(self._sort_tokens)

    def step(self, pending: bytes, token: bytes) -> _Step | None:
        data, closing = pending + token, self._closing
        if not self.escapes:
            starts = range(len(data) + 1)
            cut = next(at for at in starts if closing.startswith(data[at : at + len(closing)]))
            return _Step(data[:cut], data[cut:], data.startswith(closing, cut))
        body = _JSON_BODY.match(data)
        assert body
        text, rest = re.sub(rb"\\.", lambda e: _ESCAPES[e[0][1]], body[0]), data[body.end() :]
        too_long = pending and len(token) > _LONGEST_AFTER_BACKSLASH
        if too_long or not (rest in (b"", b"\\") or rest.startswith(closing)):
            return None
        return _Step(text, rest, rest.startswith(closing))

    def _sort_tokens(self, pending: bytes) -> tuple[int, dict[_Step, int]]:
        """As bits: the tokens that only add their own text, and the others by what they do."""
        plain, others = bytearray(self.vocabulary.end // 8 + 1), dict[_Step, int]()
        for token, text in enumerate(self.vocabulary.spellings):
            if not text or (step := self.step(pending, text)) is None:
                continue
            if step == (pending + text, b"", False):
                plain[token // 8] |= 1 << token % 8
            else:
                others[step] = others.get(step, 0) | 1 << token
        return int.from_bytes(plain, "little"), others


@attrs.define
class InputMatcher:
    inner: LLMatcher
    _quoting: Quoting
    _pending: bytes = b""

    def advance(self, token: int) -> list[int]:
        """Once the input is closed, returns the tokens that the call's grammar takes for it."""
        vocabulary = self._quoting.vocabulary
        step = self._quoting.step(self._pending, vocabulary.spellings[token])
        assert step
        if step.closed:
            return [vocabulary.input, *vocabulary.bytewise(step.pending)]
        self.inner.consume_tokens(vocabulary.bytewise(step.text))
        self._pending = step.pending
        return []

    def mask(self, call: LLMatcher) -> int:
        vocabulary, inner = self._quoting.vocabulary, self.inner
        plain, others = self._quoting.tokens(self._pending)
        mask = 0
        if plain and self._allows(self._pending):
            if self._pending:
                inner = inner.deep_copy()
                inner.consume_tokens(vocabulary.bytewise(self._pending))
            mask = plain & int.from_bytes(inner.compute_bitmask(), "little")
        for step, tokens in others.items():
            if self._leads_on(step, call):
                mask |= tokens
        return mask

    def copy(self) -> InputMatcher:
        return attrs.evolve(self, inner=self.inner.deep_copy())

    def _leads_on(self, step: _Step, call: LLMatcher) -> bool:
        vocabulary = self._quoting.vocabulary
        if step.closed:
            after = [vocabulary.input, *vocabulary.bytewise(step.pending)]
            return self._allows(step.text, end=True) and call.validate_tokens(after) == len(after)
        if step.pending and self._quoting.escapes:
            return any(self._allows(step.text + letter) for letter in _ESCAPES.values())
        may_close = bool(step.pending) and self._allows(step.text, end=True)
        return may_close or self._allows(step.text + step.pending)

    def _allows(self, text: bytes, *, end: bool = False) -> bool:
        vocabulary = self._quoting.vocabulary
        if not text:
            return not end or self.inner.is_accepting()
        tokens = vocabulary.bytewise(text) + [vocabulary.end] * end
        return self.inner.validate_tokens(tokens) == len(tokens)
