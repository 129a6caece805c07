"""Writing llguidance's list of grammars, most of them in its Lark syntax."""

import json
import re
from collections.abc import Mapping

from ...domain.requests.structured import StructuredOutputsParams
from .json_schema import restated

# Bounded, because a model that is denied its preferred token may pad with spaces for ever.
_WHITESPACE = r"[ \n\r\t]{1,32}"
ANY_TEXT = "/(?s:.*)/"
ANSWER = "@answer"
# Forcing allows only the tokenizer's own spelling of fixed text. That may hold a special token,
# which the grammar then rejects, or a token that another rule bans.
_OPTIONS = '%llguidance {"no_forcing": true}'
_INLINE_SCHEMA = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\\n]|\\.)+/|(%json\s*)')


class Rules:
    """A Lark grammar under construction. Equal bodies share a rule."""

    def __init__(self) -> None:
        self._lines = [_OPTIONS]
        self._names: dict[tuple[str, str], str] = {}
        self._count = 0
        self.size = 0

    def new_name(self) -> str:
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> None:
        self._lines.append(f"{name}: {body}")
        self.size += len(body)

    def rule(self, body: str, attribute: str = "") -> str:
        if (body, attribute) not in self._names:
            name = self._names[body, attribute] = self.new_name()
            self.define(f"{name}[{attribute}]" if attribute else name, body)
        return self._names[body, attribute]

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never backtracks, so text that may begin alike must be in one."""
        if (body, "terminal") not in self._names:
            name = self._names[body, "terminal"] = self.new_name().upper()
            self.define(name, body)
        return self._names[body, "terminal"]

    def lazy(self, body: str) -> str:
        """A lexeme that ends at its first match, and ends the others with it."""
        return self.rule(body, "lazy")

    def grammars(self, start: str, answer: StructuredOutputsParams | None) -> str:
        """`ANSWER` in a rule stands for `answer`."""
        main = {"lark_grammar": "\n".join([*self._lines, f"start: {start}"])}
        parts = [{"name": ANSWER[1:], **_answer(answer)}] if answer else []
        return json.dumps({"grammars": [main, *parts]})


def structure_grammars(structure: StructuredOutputsParams, special: Mapping[str, int]) -> str:
    """`special` has the tokens that llguidance does not read as text, by their spelling."""
    rules, body = Rules(), ANSWER
    if structure.reasoning_markers:
        opening, closing = structure.reasoning_markers
        thought = rules.lazy(f"{ANY_TEXT} {literal(closing)}")
        if closing in special:
            thought = f"({thought} | {ANY_TEXT} <[{special[closing]}]>)"
        thought += ' "\\n\\n"?'
        if opening:
            token = f"<[{special[opening]}]> | " if opening in special else ""
            thought = f"(({token}{literal(opening)}) {thought})?"
        body = f"{thought} {body}"
    return rules.grammars(body, structure)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def regex(pattern: str) -> str:
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def _answer(structure: StructuredOutputsParams) -> dict[str, object]:
    from llguidance import grammar_from

    if structure.regex is not None:
        return {"lark_grammar": f"start: {regex(structure.regex)}"}
    if structure.choice is not None:
        # One terminal, so that the lexer tells the choices apart and the parser has one item.
        choices = " | ".join(map(literal, filter(None, structure.choice))) or "/(?:)/"
        return {"lark_grammar": f"start: CHOICE{'?' * ('' in structure.choice)}\nCHOICE: {choices}"}
    if structure.grammar is not None:
        return {"lark_grammar": _restate_inline(grammar_from("grammar", structure.grammar))}
    spacing: dict[str, object] = {"whitespace_pattern": structure.whitespace_pattern or _WHITESPACE}
    if structure.disable_any_whitespace:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    schema = json.loads(str(structure.json or '{"type": "object"}'))
    return {"json_schema": restated(schema) | {"x-guidance": spacing}}


def _restate_inline(grammar: str) -> str:
    """Lark may hold schemas, each after `%json`."""
    done, copied, at = "", 0, 0
    while found := _INLINE_SCHEMA.search(grammar, at):
        at = found.end()
        if found[1]:
            schema, end = json.JSONDecoder().raw_decode(grammar, at)
            done += grammar[copied:at] + json.dumps(restated(schema))
            copied = at = end
    return done + grammar[copied:]
