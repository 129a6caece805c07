"""Finding tool calls in an answer. How the text is cut into pieces never changes the result."""

import json
import re
from collections.abc import Collection
from typing import NamedTuple

import attrs

from .messages import json_object
from .reasoning import split_at


class CallFormat(NamedTuple):
    """Calls are JSON objects. Runs of them begin with `opening`, and `fillers` stand between."""

    opening: str
    """If empty, calls can only begin the answer."""
    fillers: tuple[str, ...]
    closing: str = ""
    """It ends a call even if the object is unfinished."""
    separator: str = "\n"
    """What a model writes between two calls."""

    @property
    def tags(self) -> tuple[str, str]:
        """Before and after a call. With no `opening`, the first is optional."""
        return self.opening or self.fillers[0], self.closing

    def write(self, call: str) -> str:
        return "\n".join(filter(None, (self.opening, call, self.closing)))


TOOL_CALL_PARSERS = {
    "hermes": CallFormat("<tool_call>", ("<tool_call>", "</tool_call>"), "</tool_call>"),
    "llama3_json": CallFormat("", ("<|python_tag|>", ";", ","), separator="; "),
}
JSON_LIST = CallFormat("", ("[", ",", "]"))

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"([^"\\]+)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)
# The rest of a JSON string, then the letter after it. That is empty if the text runs out first.
_STRING_END = re.compile(r'(?:[^"\\\x00-\x1f]|\\.)*+(?:"\s*+(.?)|\\?\Z())', re.DOTALL)


@attrs.define
class CallPiece:
    index: int
    name: str | None
    """Only in a call's first piece."""
    arguments: str


class CallParser:
    """Text that turns out not to be a call is given back as content, unchanged.

    With `only_known`, a call must name one of `tools`. With `only_first`, calls count only where
    they begin the answer.
    """

    def __init__(
        self,
        form: CallFormat,
        tools: Collection[str],
        *,
        only_known: bool = False,
        only_first: bool = False,
    ) -> None:
        self._form, self._tools = form, tools
        # With no opening tag, only the name tells a call from an answer that happens to be JSON.
        self._only_known = only_known or not form.opening
        self._only_first = only_first
        self._opening = form.opening
        self._arguments: list[list[str]] = []
        self._in_prose = bool(form.opening)
        self._unread = ""
        self._held = ""  # content, unless a call follows
        self._after_call = False
        self._object: _JsonObject | None = None
        self._named = False
        self._content = ""
        self._pieces: list[CallPiece] = []

    def feed(self, text: str, *, last: bool) -> tuple[str, list[CallPiece]]:
        """Returns the content and the pieces of calls that are now certain."""
        self._unread += text
        while self._unread and self._advance(last):
            pass
        if last and not self._named:
            unfinished = (self._object.text if self._object else "") + self._unread
            self._content += ("" if self._after_call else self._held) + unfinished
        result = self._content, self._pieces
        self._content, self._pieces = "", []
        return result

    def whole_calls(self) -> list[bool]:
        """For each call so far, whether its arguments are a valid JSON object."""
        return [json_object("".join(pieces)) is not None for pieces in self._arguments]

    def _advance(self, last: bool) -> bool:
        """Returns False if it needs more text."""
        if self._object is not None:
            return self._read_object(self._object, last)
        return self._read_prose() if self._in_prose else self._read_gap()

    def _read_prose(self) -> bool:
        if self._only_first and not self._opening.startswith(self._unread[: len(self._opening)]):
            self._opening = ""
        opening = self._opening
        parts = split_at(self._unread, opening) if opening else (self._unread, False, "")
        prose, opened, self._unread = parts
        self._content += prose
        if opened:
            self._in_prose, self._held = False, opening
        return opened

    def _read_gap(self) -> bool:
        text, fillers = self._unread, self._form.fillers
        filler = text[0] if text[0].isspace() else next(filter(text.startswith, fillers), "")
        if filler:
            self._held, self._unread = self._held + filler, text[len(filler) :]
        elif text[0] == "{":
            self._object = _JsonObject()
        elif any(filler.startswith(text) for filler in fillers):
            return False
        else:
            self._resume_prose("")
        return True

    def _read_object(self, reading: "_JsonObject", last: bool) -> bool:
        text, self._unread = self._unread, ""
        for place, letter in enumerate(text):
            if self._form.closing.startswith(letter):
                ends = self._ends_call(text[place:], reading.in_string, last)
                if ends is not False:
                    self._unread = text[place:]
                    if ends:
                        self._close_object(reading.text)
                    return bool(ends)
            depth = reading.depth
            reading.push(letter)
            if self._named and not reading.inner_closed_before:
                self._add(None, letter)
            elif (depth, reading.depth) == (1, 2) and not self._named:
                head = _HEAD.fullmatch(reading.text)
                if head and self._is_tool(head[1]):
                    self._named = True
                    self._add(head[1], letter)
            if not reading.depth:
                self._unread = text[place + 1 :]
                self._close_object(reading.text)
                break
        return True

    def _ends_call(self, text: str, in_string: bool, last: bool) -> bool | None:
        """Whether `text` begins with a closing tag that is no string's own. None if it may yet."""
        closing = self._form.closing
        if not text.startswith(closing):
            return None if closing.startswith(text) and not last else False
        # A stray quote also opens a string, but not one that goes on to end as JSON's do.
        if not (in_string and (end := _STRING_END.match(text))):
            return True
        if not end[1]:
            return True if last else None
        return end[1] not in ",:}]"

    def _close_object(self, text: str) -> None:
        if self._named or self._add_whole(text):
            self._held, self._after_call = "", True
        else:
            self._resume_prose(text)
        self._object, self._named = None, False

    def _add_whole(self, text: str) -> bool:
        """For a call that could not be streamed, such as one that names its tool last."""
        try:
            call = json.loads(text)
        except (ValueError, RecursionError):
            return False
        name = call.get("name")
        arguments = _as_object(call.get("arguments", call.get("parameters")))
        if not (isinstance(name, str) and self._is_tool(name) and arguments):
            return False
        self._add(name, arguments)
        return True

    def _is_tool(self, name: str) -> bool:
        return not self._only_known or name in self._tools

    def _resume_prose(self, text: str) -> None:
        self._content += ("" if self._after_call else self._held) + text
        self._in_prose, self._held, self._after_call = True, "", False

    def _add(self, name: str | None, arguments: str) -> None:
        if name is not None:
            self._arguments.append([])
        self._arguments[-1].append(arguments)
        if name is None and self._pieces:
            self._pieces[-1].arguments += arguments
        else:
            self._pieces.append(CallPiece(len(self._arguments) - 1, name, arguments))


def _as_object(arguments: object) -> str | None:
    """As the text of a JSON object, which alone may be sent back in the next turn."""
    try:
        if isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        if not isinstance(arguments, dict | None):
            return None
        return json.dumps(arguments or {}, ensure_ascii=False, allow_nan=False)
    except (ValueError, RecursionError):
        return None


class _JsonObject:
    """Follows the nesting of a JSON object, letter by letter."""

    def __init__(self) -> None:
        self.depth = 0
        self.inner_closed_before = False
        """Whether an object or list inside it had ended before the latest letter."""
        self._letters: list[str] = []
        self.in_string = self._escaped = self._inner_closed = False

    @property
    def text(self) -> str:
        return "".join(self._letters)

    def push(self, letter: str) -> None:
        self._letters.append(letter)
        self.inner_closed_before = self._inner_closed
        if self._escaped:
            self._escaped = False
        elif self.in_string:
            self._escaped, self.in_string = letter == "\\", letter != '"'
        elif letter == '"':
            self.in_string = True
        elif letter in "{[":
            self.depth += 1
        elif letter in "}]":
            self.depth -= 1
            self._inner_closed |= self.depth == 1
