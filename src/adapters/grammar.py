"""The grammar port, over llguidance, which is imported when the first grammar comes."""

from __future__ import annotations

import functools
import json
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from ..domain.errors import RequestError
from ..domain.requests.structured import StructuredOutputsParams
from ..ports import Matcher, OpenTokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

# Bounded, because a model that is denied its preferred token may pad with spaces for ever.
_WHITESPACE = r"[ \n\r\t]{1,32}"
_ANY_TEXT = "/(?s:.*)/"
_REASON_LENGTH = 400
_GRAMMARS_KEPT = 32
# llguidance recurses along references, and a few thousand overflow an ordinary stack. This one
# holds the longest chain that fits MAX_STRUCTURE_LENGTH; only the pages it touches cost memory.
_STACK_BYTES = 1 << 29


class LLGuidanceCompiler:
    def __init__(self, tokenizer: OpenTokenizer) -> None:
        self._tokenizer = tokenizer
        self._vocabularies: dict[frozenset[int], LLTokenizer] = {}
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
        from llguidance import LLMatcher, LLParserLimits

        try:
            vocabulary = self._vocabulary(end_ids)
            grammars = [{"name": "answer", **_grammar(structure)}]
            if structure.reasoning_markers:
                grammars.insert(0, _after_reasoning(structure.reasoning_markers, vocabulary))
            matcher = LLMatcher(
                vocabulary,
                json.dumps({"grammars": grammars}),
                log_level=0,
                limits=LLParserLimits(verbose_errors=False),
            )
        except ValueError as error:
            raise _refusal(str(error)) from None
        return _Matcher(matcher, _next_tokens(matcher))

    def _vocabulary(self, end_ids: frozenset[int]) -> LLTokenizer:
        from llguidance import LLTokenizer

        if not end_ids:
            raise RequestError(
                "Structured output needs an end token. Set eos_token_id in the model's config.json."
            )
        with self._lock:
            if end_ids not in self._vocabularies:
                self._vocabularies[end_ids] = LLTokenizer(
                    self._tokenizer.definition(),
                    n_vocab=max(self._tokenizer.vocabulary, max(end_ids) + 1),
                    eos_token=sorted(end_ids),
                )
            return self._vocabularies[end_ids]


class _Matcher:
    def __init__(self, matcher: LLMatcher, allowed: int) -> None:
        self._matcher = matcher
        self.allowed = allowed

    @property
    def complete(self) -> bool:
        return self._matcher.is_stopped()

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self.allowed = _next_tokens(self._matcher)

    def copy(self) -> Matcher:
        return _Matcher(self._matcher.deep_copy(), self.allowed)


def _next_tokens(matcher: LLMatcher) -> int:
    mask = matcher.compute_bitmask()
    # llguidance never raises: it stays in an error state, in which it allows the end tokens.
    if matcher.is_error():
        raise _refusal(matcher.get_error())
    return int.from_bytes(mask, "little")


def _grammar(structure: StructuredOutputsParams) -> dict[str, object]:
    from llguidance import grammar_from, regex_to_lark

    if structure.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(structure.regex, 'dw') or '(?:)'}/"}
    if structure.choice is not None:
        return {"lark_grammar": "start: " + " | ".join(map(_literal, structure.choice))}
    if structure.grammar is not None:
        return {"lark_grammar": grammar_from("grammar", structure.grammar)}
    schema = json.loads(str(structure.json)) if structure.json else {"type": "object"}
    spacing: dict[str, object] = {"whitespace_pattern": structure.whitespace_pattern or _WHITESPACE}
    if structure.disable_any_whitespace:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return {"json_schema": schema | {"x-guidance": spacing}}


def _after_reasoning(markers: Sequence[str], vocabulary: LLTokenizer) -> dict[str, object]:
    opening, closing = (_marker(text, vocabulary) for text in markers)
    # Text never matches a special token, so only a plain marker needs the shortest match.
    lazy = "[lazy]" if closing.startswith('"') else ""
    thought = f'{opening} thought "\\n\\n"?' if markers[0] else 'thought "\\n\\n"?'
    rules = f"start: ({thought}){'?' if markers[0] else ''} @answer\n"
    return {"lark_grammar": f"{rules}thought{lazy}: {_ANY_TEXT} {closing}"}


def _marker(text: str, vocabulary: LLTokenizer) -> str:
    tokens = vocabulary.tokenize_str(text, parse_special=True)
    special = len(tokens) == 1 and vocabulary.is_special_token(tokens[0])
    return f"<[{tokens[0]}]>" if special else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(reason: str) -> RequestError:
    reason = reason.replace("<non-verbose/>", "").strip()[:_REASON_LENGTH]
    if reason.startswith("NoExtension"):
        reason = "no text matches it"
    return RequestError(f"The structured output cannot be enforced; mend or simplify it: {reason}")
