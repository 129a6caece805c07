"""The grammar port, over llguidance, which is imported when the first grammar comes."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import attrs

from ..domain.checks import brief
from ..domain.errors import RequestError
from ..domain.requests.structured import StructuredOutputsParams
from ..ports import Matcher, OpenTokenizer
from .lark import grammars

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLParserLimits

_REASON_LENGTH = 400
_GRAMMARS_KEPT = 32
# llguidance recurses along references, and a few thousand overflow an ordinary stack. This one
# holds the longest chain that fits MAX_STRUCTURE_LENGTH; only the pages it touches cost memory.
_STACK_BYTES = 1 << 29


class LLGuidanceCompiler:
    def __init__(self, tokenizer: OpenTokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabulary: _Vocabulary | None = None
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile_on_a_deep_stack)

    def compile(self, structure: StructuredOutputsParams, end_ids: Collection[int]) -> Matcher:
        return self._compiled(structure, frozenset(end_ids)).copy()

    def _compile_on_a_deep_stack(
        self, structure: StructuredOutputsParams, end_ids: frozenset[int]
    ) -> Matcher:
        with ThreadPoolExecutor(1) as worker:
            with self._starting:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = worker.submit(self._compile, structure, end_ids)
                finally:
                    threading.stack_size(usual)
            return compiled.result()

    def _compile(self, structure: StructuredOutputsParams, end_ids: frozenset[int]) -> Matcher:
        from llguidance import LLMatcher

        if not end_ids:
            raise RequestError(
                "Structured output needs an end token. Set eos_token_id in the model's config.json."
            )
        try:
            with self._lock:
                vocabulary = self._vocabulary = self._vocabulary or _Vocabulary(self._tokenizer)
            for choice in structure.choice or ():
                vocabulary.check_spelling(choice)
            grammar = grammars(structure, vocabulary.special)
            matcher = LLMatcher(vocabulary.index, grammar, log_level=0, limits=_limits(grammar))
        except (ValueError, RecursionError) as error:
            raise _refusal(str(error)) from None
        start = _Matcher(matcher, vocabulary, sum(1 << token for token in end_ids))
        start.compute_mask()
        return start


class _Vocabulary:
    def __init__(self, tokenizer: OpenTokenizer) -> None:
        from llguidance import LLTokenizer

        definition, size = json.loads(tokenizer.definition()), tokenizer.vocabulary
        # A letter that doubles as a special token, as "!" pads, has no other spelling.
        added = [
            entry | {"special": entry["special"] and len(entry["content"]) > 1}
            for entry in definition.get("added_tokens", [])
        ]
        # Its end token is one that no model has, because a model's own may also be plain text.
        end = {"id": size, "content": "<|hexinfer_end|>", "special": True}
        end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        extended = json.dumps(definition | {"added_tokens": [*added, end]})
        self.index = LLTokenizer(extended, eos_token=size)
        self.usable = (1 << size) - 1
        self.special: dict[str, int] = {}
        for token in (entry["id"] for entry in added):
            text = self.index.decode_str([token])
            if self.index.is_special_token(token):
                self.special[tokenizer.decode([token])] = token
            elif tokenizer.decode([token, token]) not in (text * 2, (text * 2).removeprefix(" ")):
                self.usable &= ~(1 << token)  # the grammar and the answer would read it differently

    def check_spelling(self, text: str) -> None:
        if self.index.decode_str(self.index.greedy_tokenize(text)) != text:
            raise ValueError(f"the model's vocabulary cannot spell {brief(text)}")


@attrs.define
class _Matcher:
    _matcher: LLMatcher
    _vocabulary: _Vocabulary
    _ends: int
    _tokens: list[int] = attrs.Factory(list)
    allowed: int = 0
    accepting: bool = False
    complete: bool = False

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._tokens.append(token)
        self.compute_mask()

    def compute_mask(self) -> None:
        matcher = self._matcher
        text = int.from_bytes(matcher.compute_bitmask(), "little") & self._vocabulary.usable
        # llguidance never raises: it stays in an error state, in which it allows its end token.
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        self.accepting = matcher.is_accepting()
        self.complete = self.accepting and not text
        self.allowed = text | self._ends if self.accepting else text

    def accepts_without(self, tail: str) -> bool:
        index, dropped = self._vocabulary.index, tail.encode()
        recent, count = b"", 0
        while count < len(self._tokens) and (dropped not in recent or _starts_midway(recent)):
            count += 1
            recent = index.decode_bytes([self._tokens[-count]]) + recent
        kept = index.greedy_tokenize(recent[: recent.rfind(dropped)].decode(errors="replace"))
        matcher = self._matcher.deep_copy()
        return matcher.rollback(count) and matcher.consume_tokens(kept) and matcher.is_accepting()

    def copy(self) -> Matcher:
        return attrs.evolve(self, matcher=self._matcher.deep_copy(), tokens=self._tokens.copy())


def _starts_midway(text: bytes) -> bool:
    return b"\x80" <= text < b"\xc0"


def _limits(grammar: str) -> LLParserLimits:
    """They grow with the grammar, so that only ambiguity, and never size, reaches them."""
    from llguidance import LLParserLimits

    size = len(grammar)
    return LLParserLimits(
        max_items_in_row=2_000 + size,
        step_max_items=500_000 + 100 * size,
        initial_lexer_fuel=1_000_000 + 200 * size,
        step_lexer_fuel=1_000_000 + 200 * size,
        verbose_errors=False,
    )


def _refusal(reason: str) -> RequestError:
    reason = reason.replace("<non-verbose/>", "").strip()[:_REASON_LENGTH]
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    return RequestError(f"The structured output cannot be enforced; mend or simplify it: {reason}")
