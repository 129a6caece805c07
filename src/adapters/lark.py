"""A structure as llguidance's list of grammars, most of them in its Lark syntax."""

import json
import re
from collections.abc import Mapping

from ..domain.chat.reasoning import THINK_TAGS
from ..domain.chat.tool_schema import ProseAndCalls, StructureOrCalls
from ..domain.requests.structured import StructuredOutputsParams
from .json_schema import restated

# Bounded, because a model that is denied its preferred token may pad with spaces for ever.
_WHITESPACE = r"[ \n\r\t]{1,32}"
_ANY_TEXT = "/(?s:.*)/"
_GAP = r"GAP: /[ \n]/"
# Forcing allows only the tokenizer's own spelling of fixed text. That may hold a special token,
# which the grammar then rejects, or a token that another rule bans.
_OPTIONS = '%llguidance {"no_forcing": true}'
_INLINE_SCHEMA = re.compile(r'"(?:[^"\\\n]|\\.)*"|(?://|#).*|/(?:[^/\\\n]|\\.)+/|(%json\s*)')


def grammars(structure: StructuredOutputsParams, special: Mapping[str, int]) -> str:
    """`special` has the tokens that llguidance does not read as text, by their spelling."""
    parts = [{"name": "answer", **_answer(structure)}]
    rules, body = [_OPTIONS], "@answer"
    if isinstance(structure, StructureOrCalls):
        parts.append({"name": "call", "json_schema": _spaced(structure.call_schema, structure)})
        opening, closing = (_marker(tag, special) for tag in structure.form.tags)
        call = f"{opening} GAP? @call GAP? {closing}"
        if not structure.form.opening:
            call = f"{opening}? @call"
        more = f" ({_literal(structure.form.separator)} call)*" if structure.several else ""
        rules += [f"call: {call}", _GAP]
        body = f"(@answer | call{more})"
    if isinstance(structure, ProseAndCalls):
        rules += _prose_and_calls(structure, special)
        body = "prose_and_calls"
    if structure.reasoning_markers:
        opening, closing = structure.reasoning_markers
        rules.append(f"spelled[lazy]: {_ANY_TEXT} {_literal(closing)}")
        thought = "spelled"
        if closing in special:
            thought = f"(spelled | {_ANY_TEXT} <[{special[closing]}]>)"
        thought += ' "\\n\\n"?'
        body = (
            f"({_marker(opening, special)} {thought})? {body}" if opening else f"{thought} {body}"
        )
    main = {"lark_grammar": "\n".join([*rules, f"start: {body}"])}
    return json.dumps({"grammars": [main, *parts]})


def _prose_and_calls(structure: ProseAndCalls, special: Mapping[str, int]) -> list[str]:
    """Wherever the call parser would find a call, there is one that fits `@answer`."""
    form = structure.form
    opening, closing = form.tags
    fillers = " | ".join(map(_literal, form.fillers))
    excluded = rf'(/\s/ | {fillers})* "{{"'
    if not form.opening and structure.reasoning_markers and structure.reasoning_markers[0]:
        excluded += f" | {_literal(structure.reasoning_markers[0])}"
    # Where the parser takes an object for a call, prose may not begin with one.
    rules = [_GAP, f"PROSE: {_ANY_TEXT}", f"NO_OBJECT: PROSE & ~(({excluded}) PROSE)"]
    if form.opening:
        for name, text in (("first", "PROSE"), ("next", "NO_OBJECT")):
            token = f" | {text} <[{special[opening]}]>" if opening in special else ""
            rules += [
                f"to_{name}[lazy]: {text} {_literal(opening)}",
                f"{name}_call: (to_{name}{token}) GAP? @answer GAP? {_marker(closing, special)}",
            ]
        body = "first_call next_call* NO_OBJECT | PROSE"
    else:
        call = f"{_marker(opening, special)}? @answer"
        body = f"{call} ({_literal(form.separator)} {call})* | NO_OBJECT"
    # With no reasoning parser, a model's thoughts are part of its prose.
    tags = [] if structure.reasoning_markers else [tag for tag in THINK_TAGS if tag in special]
    thoughts = "".join(f"(PROSE <[{special[tag]}]>)? " for tag in tags)
    return [*rules, f"prose_and_calls: {thoughts}({body})"]


def _answer(structure: StructuredOutputsParams) -> dict[str, object]:
    from llguidance import grammar_from, regex_to_lark

    if structure.regex is not None:
        return {"lark_grammar": f"start: /{regex_to_lark(structure.regex, 'dw') or '(?:)'}/"}
    if structure.choice is not None:
        # One terminal, so that the lexer tells the choices apart and the parser has one item.
        choices = " | ".join(map(_literal, filter(None, structure.choice))) or "/(?:)/"
        return {"lark_grammar": f"start: CHOICE{'?' * ('' in structure.choice)}\nCHOICE: {choices}"}
    if structure.grammar is not None:
        return {"lark_grammar": _restate_inline(grammar_from("grammar", structure.grammar))}
    return {"json_schema": _spaced(str(structure.json or '{"type": "object"}'), structure)}


def _spaced(schema: str, structure: StructuredOutputsParams) -> object:
    spacing: dict[str, object] = {"whitespace_pattern": structure.whitespace_pattern or _WHITESPACE}
    if structure.disable_any_whitespace:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    return restated(json.loads(schema)) | {"x-guidance": spacing}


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


def _marker(text: str, special: Mapping[str, int]) -> str:
    """As one token, or spelled out."""
    return f"(<[{special[text]}]> | {_literal(text)})" if text in special else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
