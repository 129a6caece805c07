"""Reading a conversation's messages into the form that chat templates take."""

import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from ..checks import brief
from ..errors import RequestError
from .images import IMAGE_MARK, is_image_part, joined_around_images

Turn = dict[str, object]
TOOL_ROLES = ("tool", "ipython")
REASONING_KEYS = ("reasoning", "reasoning_content", "thinking")
_TEXT_PARTS = ("text", "refusal")


def read_messages(messages: object) -> list[Turn]:
    """Copies, with their parts joined. Only beside `tool_calls` may content be None or absent."""
    if not isinstance(messages, list | tuple) or not messages:
        raise RequestError(f"messages must be a non-empty list, not {brief(messages)}.")
    return [_read_message(message) for message in messages]


def with_reasoning(turn: Turn) -> Turn:
    """Templates know it by any of three names."""
    reasoning = turn.get("reasoning_content") or turn.get("reasoning")
    if not reasoning:
        return turn
    if not isinstance(reasoning, str):
        raise RequestError(f"A message's reasoning must be text, not {brief(reasoning)}.")
    return turn | dict.fromkeys(REASONING_KEYS, reasoning)


def with_arguments(turn: Turn, *, as_text: bool) -> Turn:
    """Its calls' arguments, all as JSON text or all as objects."""
    calls = [_call(call, as_text) for call in tool_calls(turn)]
    return turn | {"tool_calls": calls} if calls else turn


def tool_calls(turn: Mapping[str, object]) -> Sequence[Mapping[str, object]]:
    calls = turn.get("tool_calls") or ()
    if not isinstance(calls, list | tuple) or not all(isinstance(c, Mapping) for c in calls):
        raise RequestError(f"tool_calls must be a list of objects, not {brief(calls)}.")
    return calls


def function_of(call: Mapping[str, object]) -> tuple[str, dict[str, object]]:
    """A call's name and arguments."""
    function = inner if isinstance(inner := call.get("function"), Mapping) else call
    return str(function.get("name")), _as_object(as_text(function.get("arguments") or {}))


def json_object(text: str) -> dict[str, object] | None:
    """None unless the text is a valid JSON object."""
    try:
        value = json.loads(text, parse_constant=_not_json)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_text(value: object) -> str:
    try:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{brief(value)} cannot be written as JSON: {error}.") from None


def _call(call: Mapping[str, object], text_wanted: bool) -> Turn:
    if not isinstance(function := call.get("function"), Mapping):
        return dict(call)
    arguments = function.get("arguments") or {}
    if text_wanted:
        arguments = as_text(arguments)
    elif isinstance(arguments, str):
        arguments = _as_object(arguments)
    typed = {**call, "type": call.get("type", "function")}
    return typed | {"function": {**function, "arguments": arguments}}


def _as_object(arguments: str) -> dict[str, object]:
    """A call that was cut off is history too."""
    parsed = json_object(arguments)
    return {"unparsed": arguments} if parsed is None else parsed


def _read_message(message: object) -> Turn:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"A message needs a role and content, not {brief(message)}.")
    kept = {key: value for key, value in message.items() if value is not None or key == "content"}
    if not kept.get("content") and kept.get("refusal"):
        kept["content"] = kept["refusal"]
    if kept.get("content") is None and kept.keys() & {"reasoning", "reasoning_content"}:
        kept["content"] = None if kept.get("tool_calls") else ""
    content = kept.get("content")
    if content is None and "tool_calls" in kept:
        return kept
    # A tool may answer with any data, which templates write out as JSON.
    is_data = kept["role"] in TOOL_ROLES and content is not None
    if isinstance(content, list) and (not is_data or all(map(_is_part, content))):
        kept["content"] = joined_around_images(list(map(_part_text, content)), "\n")
    elif not (is_data or isinstance(content, str)):
        raise RequestError(f"A message's content must be text: {brief(message)}.")
    return kept


def _is_part(item: object) -> bool:
    return (isinstance(item, Mapping) and item.get("type") in _TEXT_PARTS) or is_image_part(item)


def _part_text(part: object) -> str:
    if is_image_part(part):
        return IMAGE_MARK
    text = part.get(part["type"]) if isinstance(part, Mapping) and _is_part(part) else None
    if not isinstance(text, str):
        raise RequestError(
            f"Only text and image parts are supported in a message, not {brief(part)}."
        )
    return text


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)
