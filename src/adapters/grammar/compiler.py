"""From a structure or a reply to a matcher at its start."""

from __future__ import annotations

import functools
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import attrs

from ...domain.chat.conversation import ToolChoice
from ...domain.chat.reply import Reply
from ...domain.errors import RequestError
from ...domain.requests.structured import StructuredOutputsParams
from ...ports import Matcher, OpenTokenizer
from .batch import MatcherBatches
from .custom_input import InputMatcher, Quoting
from .lark import structure_grammars
from .matchers import EitherMatcher, GrammarMatcher, refusal
from .replies import ReplyGrammar, capture_name, input_closing
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

_GRAMMARS_KEPT = 32
# One for structures, one for the model's format, and room for another template's.
_VOCABULARIES_KEPT = 3
# llguidance recurses along references, and a few thousand overflow an ordinary stack. This one
# holds the longest chain that fits MAX_STRUCTURE_LENGTH; only the pages it touches cost memory.
_STACK_BYTES = 1 << 29


class LLGuidanceCompiler:
    def __init__(self, tokenizer: OpenTokenizer) -> None:
        self._indexed = functools.lru_cache(_VOCABULARIES_KEPT)(
            functools.partial(Vocabulary, tokenizer)
        )
        self._quoting = functools.lru_cache(_VOCABULARIES_KEPT)(Quoting)
        self._lock = threading.Lock()
        self._starting = threading.Lock()
        self._compiled = functools.lru_cache(_GRAMMARS_KEPT)(self._compile_on_a_deep_stack)
        self._batches = MatcherBatches()

    def compile(self, shape: StructuredOutputsParams | Reply, end_ids: Collection[int]) -> Matcher:
        return self._compiled(shape, frozenset(end_ids)).copy()

    def advance(self, steps: Sequence[tuple[Matcher, int]]) -> list[RequestError | None]:
        return self._batches.advance(steps)

    def _compile_on_a_deep_stack(
        self, shape: StructuredOutputsParams | Reply, end_ids: frozenset[int]
    ) -> Matcher:
        if not end_ids:
            raise RequestError(
                "Structured output needs an end token. Set eos_token_id in the model's config.json."
            )
        with ThreadPoolExecutor(1) as worker:
            with self._starting:
                usual = threading.stack_size(_STACK_BYTES)
                try:
                    compiled = worker.submit(self._compile, shape, end_ids)
                finally:
                    threading.stack_size(usual)
            try:
                return compiled.result()
            except RequestError:
                raise
            except (ValueError, RecursionError) as error:
                raise refusal(str(error)) from None

    def _compile(self, shape: StructuredOutputsParams | Reply, ends: frozenset[int]) -> Matcher:
        if isinstance(shape, Reply) and shape.is_json_or_calls and shape.choice.tools:
            calls = attrs.evolve(shape.choice, required=True)
            sides = (
                attrs.evolve(shape, choice=ToolChoice()),
                attrs.evolve(shape, choice=calls, structure=None),
            )
            return EitherMatcher([self._compile(side, ends) for side in sides])
        with self._lock:
            vocabulary = self._indexed(shape.format.spelling if isinstance(shape, Reply) else None)
        structure = shape.structure if isinstance(shape, Reply) else shape
        for choice in (structure and structure.choice) or ():
            vocabulary.check_spelling(choice)
        inputs = {}
        if isinstance(shape, Reply):
            grammar = ReplyGrammar(shape, vocabulary.input).text()
            inputs = self._inputs(shape, vocabulary)
        else:
            grammar = structure_grammars(shape, vocabulary.special)
        start = GrammarMatcher(_start(grammar, vocabulary), vocabulary, ends, inputs)
        start.compute_mask()
        return start

    def _inputs(self, reply: Reply, vocabulary: Vocabulary) -> dict[str, InputMatcher]:
        inputs = {}
        for place, tool in enumerate(reply.choice.tools):
            if tool.grammar:
                inner = _start(structure_grammars(tool.grammar, {}), vocabulary)
                inner.compute_bitmask()
                if inner.is_error():
                    raise ValueError(f"the format of the tool {tool.name}: {inner.get_error()}")
                quoting = self._quoting(input_closing(reply), vocabulary)
                inputs[capture_name(place)] = InputMatcher(inner, quoting)
        return inputs


def _start(grammar: str, vocabulary: Vocabulary) -> LLMatcher:
    """The limits grow with the grammar, so that only ambiguity, and never size, reaches them."""
    from llguidance import LLMatcher, LLParserLimits

    size = len(grammar)
    limits = LLParserLimits(
        max_items_in_row=2_000 + size,
        step_max_items=500_000 + 100 * size,
        initial_lexer_fuel=1_000_000 + 200 * size,
        step_lexer_fuel=1_000_000 + 200 * size,
        max_grammar_size=500_000 + size,
        verbose_errors=False,
    )
    return LLMatcher(vocabulary.index, grammar, log_level=0, limits=limits)
