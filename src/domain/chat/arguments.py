"""Reading a call's arguments, in any notation, into JSON text as they come."""

import ast
import json
import re
from collections.abc import Sequence

import attrs

from .formats import JSON, CallFormat, Literal, Tags
from .markers import WORD
from .messages import json_object
from .scanner import Reading, Scanner, Sink
from .tools import Tool, type_of

_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_BARE_VALUE = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"[^:=<>{}()]*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_OPENINGS = {"{": "{", "(": "{", "[": "["}
_PUNCTUATION = {",": ", ", ":": ": ", "=": ": "}


@attrs.frozen
class ArgumentReader:
    """Its methods return False where the text ends or breaks the notation."""

    _scanner: Scanner
    _form: CallFormat
    _tool: Tool
    _write: Sink

    def read(self) -> Reading[bool]:
        notation = self._form.arguments
        if isinstance(notation, Tags):
            return (yield from self._tagged(notation))
        if (yield from self._scanner.skip()) != notation.brackets[0]:
            return False
        return (yield from self._value(notation))

    def _value(self, notation: Literal) -> Reading[bool]:
        scanner, nesting, at_key = self._scanner, [], False
        while letter := (yield from scanner.skip()):
            if letter in _OPENINGS:
                nesting.append(_OPENINGS[scanner.advance(1)])
                self._write(nesting[-1])
            elif letter in "})]" and nesting:
                scanner.advance(1)
                self._write("}" if nesting.pop() == "{" else "]")
            elif letter in _PUNCTUATION:
                self._write(_PUNCTUATION[scanner.advance(1)])
            elif not (yield from self._scalar(notation, letter, at_key, len(nesting))):
                return False
            if not nesting:
                return True
            at_key = letter in "{(," and nesting[-1] == "{"
        return False

    def _scalar(self, notation: Literal, letter: str, at_key: bool, depth: int) -> Reading[bool]:
        scanner, pieces = self._scanner, list[str]()
        if notation.quote and (yield from scanner.take([notation.quote])):
            ends = [f"{notation.quote}~{after}" for after in ",:}]"]
            return (yield from self._raw_string(notation.quote, ends))
        if letter == '"':
            return (yield from self._escaped_string(self._write))
        if letter == "'" and notation.brackets == "()" and depth == 1:
            # LFM2's template puts an argument between these without escaping it.
            scanner.advance(1)
            ends = [f"', {WORD}=", f"'){self._form.closing}", f"'), {WORD}("]
            return (yield from self._raw_string("'", ends))
        if letter == "'":
            yield from self._escaped_string(pieces.append)
            try:
                self._write(JSON.write(ast.literal_eval("".join(pieces))))
            except (SyntaxError, ValueError):
                return False
            return True
        yield from scanner.run(_BARE_KEY if at_key else _BARE_VALUE, pieces.append)
        word = "".join(pieces).strip()
        self._write(JSON.write(word) if at_key and word else _CONSTANTS.get(word, word))
        return bool(word)

    def _escaped_string(self, sink: Sink) -> Reading[bool]:
        scanner = self._scanner
        sink(quote := scanner.advance(1))
        while letter := (yield from scanner.run(_UNESCAPED[quote], sink)):
            sink(scanner.advance(1))
            if letter == quote:
                return True
            sink((yield from scanner.letter()))
        return False

    def _raw_string(self, closing: str, ends: Sequence[str], padding: str = "") -> Reading[bool]:
        """It has no escapes, so only what follows a `closing` shows that the string ends there."""
        held = ""

        def write(text: str) -> None:
            nonlocal held
            kept = (held + text).removesuffix(padding)
            held = (held + text)[len(kept) :]
            self._write(JSON.write(kept)[1:-1])

        self._write('"')
        if not (yield from self._scanner.until(ends, write)):
            return False
        self._scanner.advance(len(closing))
        self._write('"')
        return True

    def _tagged(self, tags: Tags) -> Reading[bool]:
        scanner, form = self._scanner, self._form
        openings = [f"~{each}" for each in (tags.opening, tags.json_opening) if each]
        after = form.closing if form.separator is None else ""
        ends = [tags.closing + each for each in (*openings, f"~{form.tails[0]}{after}")]
        self._write("{")
        separator = ""
        while found := (yield from scanner.take(openings)):
            self._write(f"{separator}{JSON.write(found.name)}: ")
            separator, allowed = ", ", self._tool.argument_types(found.name)
            if tags.json_opening:
                allowed = frozenset(["string"] if found.marker == openings[0] else [])
            if tags.padding and (letter := (yield from scanner.letter())) != tags.padding:
                scanner.unread(letter)
            if allowed == {"string"}:
                read = yield from self._raw_string(tags.closing, ends, tags.padding)
            elif "string" in allowed:
                read = yield from self._string_or_other(tags, ends, allowed)
            else:
                read = yield from self._value(JSON)
                read = read and bool((yield from scanner.take([f"~{tags.closing}"])))
            if not read:
                return False
        if not (yield from scanner.peek([f"~{form.tails[0]}"])):
            scanner.drop_cut([*openings, f"~{form.tails[0]}"])
            return False
        self._write("}")
        return True

    def _string_or_other(
        self, tags: Tags, ends: Sequence[str], allowed: frozenset[str]
    ) -> Reading[bool]:
        pieces: list[str] = []
        if not (yield from self._scanner.until(ends, pieces.append)):
            return False
        self._scanner.advance(len(tags.closing))
        text = "".join(pieces).removesuffix(tags.padding)
        parsed = json_object(f'{{"": {_CONSTANTS.get(text.strip(), text)}}}') or {}
        is_other = len(parsed) == 1 and type_of(parsed[""]) in allowed - {"string"}
        self._write(json.dumps(parsed[""] if is_other else text, ensure_ascii=False))
        return True
