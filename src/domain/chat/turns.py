"""Rearranging a conversation for a template that would refuse it, or lose part of it.

What a turn becomes depends only on the turns around it, so a longer conversation keeps its prefix.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping, Sequence

from .messages import REASONING_KEYS, TOOL_ROLES, Turn, as_text, tool_calls

_NO_FIELDS = {"description": "", "parameters": {"type": "object", "properties": {}}}


def with_all_fields(tool: object) -> object:
    if isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping):
        return {**tool, "function": {**function, **_NO_FIELDS, **function}}
    return tool


def content_in_reasoning(turn: Turn) -> Turn:
    """For a template that takes only one of them beside a call."""
    if not (turn.get("tool_calls") and turn.get("reasoning") and turn["content"]):
        return turn
    both = f"{turn['reasoning']}\n\n{turn['content']}"
    return turn | dict.fromkeys(REASONING_KEYS, both) | {"content": ""}


def one_call_each(turns: Sequence[Turn]) -> list[Turn]:
    """Each call in a turn of its own, and its result after it."""
    apart: list[Turn] = []
    for head, *results in _runs(turns, lambda _, turn: turn["role"] in TOOL_ROLES):
        if len(calls := tool_calls(head)) < 2:
            apart += [head, *results]
            continue
        places = {str(call.get("id")): place for place, call in enumerate(calls)}
        groups: list[list[Turn]] = [
            [({"role": "assistant", "content": ""} if place else head) | {"tool_calls": [call]}]
            for place, call in enumerate(calls)
        ]
        for place, result in enumerate(results):
            known = places.get(str(result["tool_call_id"])) if "tool_call_id" in result else None
            groups[min(place, len(calls) - 1) if known is None else known].append(result)
        apart += itertools.chain.from_iterable(groups)
    return apart


def one_system_turn(turns: Sequence[Turn]) -> list[Turn]:
    """Those at the start become one. A later one joins the user's or the tool's before it."""
    runs = _runs(turns, lambda head, turn: turn["role"] == "system" and head["role"] != "assistant")
    first, *rest = map(_joined, runs)
    return [first, *(t | {"role": "user"} if t["role"] == "system" else t for t in rest)]


def alternating(turns: Sequence[Turn]) -> list[Turn]:
    """A user's turn joins a user's or a tool's before it, and so do a model's words its own."""

    def joins(head: Turn, turn: Turn) -> bool:
        if turn["role"] == "user":
            return head["role"] in ("user", *TOOL_ROLES)
        return head["role"] == turn["role"] == "assistant" and not head.get("tool_calls")

    return [_joined(run) for run in _runs(turns, joins)]


def with_short_ids(turns: Sequence[Turn]) -> list[Turn]:
    """Mistral's template takes only ids of nine letters and digits."""

    def short(holder: Mapping[str, object], key: str) -> Turn:
        given = str(holder.get(key))
        digest = hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]
        return {**holder, key: given if re.fullmatch("[A-Za-z0-9]{9}", given) else digest}

    def rewrite(turn: Turn) -> Turn:
        if calls := tool_calls(turn):
            return turn | {"tool_calls": [short(call, "id") for call in calls]}
        return short(turn, "tool_call_id") if turn["role"] in TOOL_ROLES else turn

    return list(map(rewrite, turns))


def _runs(turns: Sequence[Turn], joins: Callable[[Turn, Turn], bool]) -> list[list[Turn]]:
    runs: list[list[Turn]] = []
    for turn in turns:
        if runs and joins(runs[-1][0], turn):
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return runs


def _joined(run: Sequence[Turn]) -> Turn:
    if len(run) == 1:
        return run[0]
    content = "\n\n".join(as_text(turn["content"]) for turn in run if turn["content"])
    return run[-1] | run[0] | {"content": content}
