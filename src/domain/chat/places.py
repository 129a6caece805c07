"""Finding which message a place in a prompt came from, by rendering with marks in the messages."""

import re
from collections.abc import Mapping, Sequence

from .messages import Turn, read_messages, tool_calls

_MARK = re.compile("\ue000([0-9]+)([+-])\ue001")


def marked(messages: Sequence[Mapping[str, object]]) -> list[Turn]:
    """Marks each one's text and its calls' names. Templates may trim, so the marks go inside."""
    turns = read_messages(messages)
    for place, turn in enumerate(turns):
        start, end = f"\ue000{place}+\ue001", f"\ue000{place}-\ue001"
        if isinstance(content := turn.get("content"), str) and (core := content.strip()):
            turn["content"] = content.replace(core, start + core + end, 1)
        if calls := tool_calls(turn):
            turn["tool_calls"] = [_renamed(call, start) for call in calls]
    return turns


def message_at(text: str, offset: int) -> int:
    """`text` is the marked prompt, and `offset` a place in the unmarked one.

    What stands between two messages belongs to the second.
    """
    place, removed, ended = 0, 0, False
    for mark in _MARK.finditer(text):
        if mark.start() - removed > offset:
            return int(mark[1]) if ended or not removed else place
        place, removed, ended = int(mark[1]), removed + len(mark[0]), mark[2] == "-"
    return place


def _renamed(call: Mapping[str, object], mark: str) -> Mapping[str, object]:
    if not isinstance(function := call.get("function"), Mapping):
        return call
    return {**call, "function": {**function, "name": f"{mark}{function.get('name')}"}}
