"""Tools, documents, calls and reasoning as message text, for a template with no place for them."""

from collections.abc import Iterable, Iterator, Sequence

from .formats import CallFormat, ReasoningFormat
from .messages import TOOL_ROLES, Turn, as_text, function_of, tool_calls


def describe_tools(tools: Iterable[object], form: CallFormat) -> str:
    example = form.write([("tool_name", {"parameter": "value"})])
    listed = "\n".join(map(as_text, tools))
    return f"You can use these tools:\n{listed}\n\nTo use one, write:\n{example}"


def describe_documents(documents: Iterable[object]) -> str:
    return "\n".join(["You can draw on these documents:", *map(as_text, documents)])


def with_note(turns: Sequence[Turn], note: str) -> Iterator[list[Turn]]:
    """The conversation with the note in each place where it could go, the best first."""
    first, *rest = turns
    if first["role"] == "system":
        yield [first | {"content": f"{first['content']}\n\n{note}"}, *rest]
    else:
        yield [{"role": "system", "content": note}, *turns]
    asked = [place for place, turn in enumerate(turns) if turn["role"] == "user"]
    for place in asked[:1] + asked[-1:]:
        noted = turns[place] | {"content": f"{note}\n\n{turns[place]['content']}"}
        yield [*turns[:place], noted, *turns[place + 1 :]]


def reasoning_in_content(turn: Turn, form: ReasoningFormat) -> Turn:
    if not turn.get("reasoning"):
        return turn
    return turn | {"content": f"{form.opening}{turn['reasoning']}{form.closing}{turn['content']}"}


def calls_in_content(turn: Turn, form: CallFormat) -> Turn:
    if not turn.get("tool_calls"):
        return turn
    calls = form.write(map(function_of, tool_calls(turn)))
    rest = {key: value for key, value in turn.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, (as_text(turn["content"]), calls)))}


def results_as_user(turns: Sequence[Turn]) -> list[Turn]:
    marked = [
        turn | {"content": f"<tool_response>\n{as_text(turn['content'])}\n</tool_response>"}
        if turn["role"] in TOOL_ROLES
        else turn
        for turn in turns
    ]
    return as_user(marked, TOOL_ROLES)


def as_user(turns: Sequence[Turn], roles: Sequence[str]) -> list[Turn]:
    """These roles' turns join the user's next to them, since many templates want alternation."""
    runs: list[list[Turn]] = []
    joins = False
    for turn in turns:
        moved = turn["role"] in roles
        if (moved or (joins and turn["role"] == "user")) and runs and runs[-1][0]["role"] == "user":
            runs[-1].append(turn)
        else:
            runs.append([{"role": "user", "content": turn["content"]} if moved else turn])
        joins = moved
    return [
        run[0] | {"content": "\n\n".join(str(turn["content"]) for turn in run)}
        if run[1:]
        else run[0]
        for run in runs
    ]
