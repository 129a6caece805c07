"""Gathering a conversation from an API that gives it in blocks or items, and not in turns."""

import itertools
from collections.abc import Collection, Mapping

from ..domain import StructuredOutputsParams
from ..domain.chat.conversation import Conversation, ToolChoice
from ..domain.chat.messages import as_text
from ..domain.chat.tools import Tool
from ..domain.checks import brief
from .http.errors import ApiError
from .schema import JsonObject
from .settings import MAX_MESSAGES, MAX_TOOLS

Piece = str | JsonObject
"""Text, or an image part."""
_NO_PARAMETERS: JsonObject = {"type": "object", "properties": {}}


def joined(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def unread(kind: str, takes_images: bool) -> str:
    return f"this model reads only {_readable(takes_images)}, not {brief(kind)}"


def left_out(kind: str, takes_images: bool) -> str:
    """For a tool's result. An agent cannot take one back, so a refusal would end its work."""
    return f"[{kind} left out: this model reads only {_readable(takes_images)}]"


def function(name: str, description: str | None, parameters: JsonObject | None) -> JsonObject:
    schema = parameters or _NO_PARAMETERS
    return {"name": name, "description": description or "", "parameters": schema}


def _readable(takes_images: bool) -> str:
    return "text and a user's or a tool's images" if takes_images else "text"


def _content(*pieces: Piece) -> str | list[JsonObject]:
    parts: list[JsonObject] = []
    for is_text, run in itertools.groupby(pieces, lambda piece: isinstance(piece, str)):
        if is_text:
            parts.append({"type": "text", "text": joined(*map(str, run))})
        else:
            parts += (piece for piece in run if isinstance(piece, dict))
    if all(part["type"] == "text" for part in parts):
        return "".join(part["text"] for part in parts)
    return parts


class Transcript:
    def __init__(self) -> None:
        self.source = ""
        """What the request calls the part that is being read."""
        self.turns: list[JsonObject] = []
        self._sources: list[str] = []
        self._listed: list[JsonObject] = []
        self._callable: dict[str, Tool] = {}
        self._called: dict[str, str] = {}

    def say(self, role: str, *pieces: Piece) -> None:
        """An assistant's are all text."""
        if role == "assistant":
            turn = self._answer()
            turn["content"] = _content(turn["content"], *pieces)
        else:
            self._add({"role": role, "content": _content(*pieces)})

    def think(self, text: str) -> None:
        if text:
            turn = self._answer()
            turn["reasoning"] = joined(turn.get("reasoning", ""), text)

    def call(self, identifier: str, name: str, arguments: str | JsonObject) -> None:
        self._called[identifier] = name
        called = {"name": name, "arguments": arguments}
        calls = self._answer().setdefault("tool_calls", [])
        calls.append({"id": identifier, "type": "function", "function": called})

    def result(self, identifier: str, *pieces: Piece) -> None:
        content = _content(*pieces)
        named = {"name": self._called[identifier]} if identifier in self._called else {}
        self._add({"role": "tool", "tool_call_id": identifier, "content": content, **named})

    def offer(
        self,
        described: JsonObject,
        *,
        listed: bool = True,
        strict: bool | None = None,
        grammar: StructuredOutputsParams | None = None,
    ) -> str:
        """Makes a tool callable, and returns its description.

        One that turns up later is described there, and not `listed`, so that the prefix stays.
        """
        self._callable[described["name"]] = Tool.of(described | {"strict": strict}, grammar)
        self._listed += [{"type": "function", "function": described}] if listed else []
        if max(len(self._callable), len(self._listed)) > MAX_TOOLS:
            raise ApiError(400, f"tools: there may be at most {MAX_TOOLS} in all.", "tools")
        return as_text(described)

    def withdraw(self, name: str) -> None:
        self._callable.pop(name, None)

    def conversation(
        self,
        variables: Mapping[str, object],
        mode: str,
        only: Collection[str] | None,
        *,
        parallel: bool,
    ) -> Conversation:
        choice = ToolChoice.of(list(self._callable.values()), mode, only, parallel=parallel)
        return Conversation(
            messages=self.turns,
            variables={"add_generation_prompt": True, **variables, "tools": self._listed or None},
            choice=choice,
            sources=self._sources,
        )

    def _answer(self) -> JsonObject:
        if not self.turns or self.turns[-1]["role"] != "assistant":
            self._add({"role": "assistant", "content": ""})
        return self.turns[-1]

    def _add(self, turn: JsonObject) -> None:
        if len(self.turns) == MAX_MESSAGES:
            field = self.source.partition("[")[0]
            raise ApiError(400, f"{field}: there may be at most {MAX_MESSAGES} turns.", field)
        self.turns.append(turn)
        self._sources.append(self.source)
