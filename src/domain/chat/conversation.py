"""What every API's request comes down to."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from ..checks import brief
from ..errors import RequestError
from .tools import Tool


@attrs.frozen(kw_only=True)
class ToolChoice:
    """The calls that an answer may make."""

    tools: tuple[Tool, ...] = ()
    required: bool = False
    parallel: bool = True

    @classmethod
    def of(
        cls,
        tools: Sequence[Tool],
        mode: str = "auto",
        only: Collection[str] | None = None,
        *,
        parallel: bool = True,
    ) -> "ToolChoice":
        """`mode` is `auto`, `required` or `none`. Of two tools with one name, the later counts."""
        by_name = {tool.name: tool for tool in tools}
        if unknown := set(only or ()) - by_name.keys():
            raise RequestError(f"tool_choice asks for {brief(min(unknown))}. Add it to tools.")
        chosen = tuple(tool for name, tool in by_name.items() if only is None or name in only)
        if mode == "required" and not chosen:
            raise RequestError("tool_choice asks for a tool. Add it to tools.")
        if mode == "none" or not chosen:
            return cls()
        return cls(tools=chosen, required=mode == "required", parallel=parallel)

    @classmethod
    def read(cls, tools: object, choice: object, *, parallel: bool = True) -> "ToolChoice":
        """From the `tools` and `tool_choice` of OpenAI's chat format."""
        mode, only = choice, None
        if isinstance(choice, Mapping) and isinstance(few := choice.get("allowed_tools"), Mapping):
            mode, only = few.get("mode"), _functions(few.get("tools"))
        elif isinstance(choice, Mapping):
            mode, only, parallel = "required", _functions([choice]), False
        if mode not in ("auto", "required", "none"):
            raise RequestError(
                f"tool_choice must be auto, required, none or a tool, not {brief(choice)}."
            )
        if mode == "none":
            return cls()
        names = None if only is None else [str(function["name"]) for function in only]
        return cls.of(list(map(Tool.of, _functions(tools))), str(mode), names, parallel=parallel)


@attrs.frozen(kw_only=True)
class Conversation:
    messages: Sequence[Mapping[str, object]]
    """As chat templates take them, which is OpenAI's chat format."""
    variables: Mapping[str, object] = attrs.Factory(dict)
    """The template's others, among them the `tools` that the model is told of."""
    choice: ToolChoice = ToolChoice()
    sources: Sequence[str] = ()
    """What the request calls each message, where that is not `messages[N]`."""


def _functions(tools: object) -> list[Mapping[str, object]]:
    """A template may take tools of any other shape. The model is only told of those."""
    listed = tools if isinstance(tools, list | tuple) else ()
    found = (tool.get("function", tool) for tool in listed if isinstance(tool, Mapping))
    return [function for function in found if isinstance(function, Mapping) and "name" in function]
