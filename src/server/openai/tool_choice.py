"""`tool_choice`: which tools the model is told of, and how it may or must call them."""

import attrs

from ...domain import StructuredOutputsParams
from ...domain.chat.tool_calls import JSON_LIST, TOOL_CALL_PARSERS, CallFormat, CallParser
from ...domain.chat.tool_schema import ProseAndCalls, StructureOrCalls, calls_schema
from ...domain.checks import brief
from ..http.errors import ApiError
from ..settings import ServerSettings
from .prompts import requested_structure
from .schema import AllowedTools, ChatBody, Tool


@attrs.frozen
class ToolUse:
    tools: list[Tool]
    structure: StructuredOutputsParams | None
    """What the whole answer must fit, calls included."""
    form: CallFormat | None = None
    """None if no call is looked for."""
    restricted: bool = False

    def parser(self) -> CallParser | None:
        if self.form is None:
            return None
        return CallParser(
            self.form,
            {tool.function.name for tool in self.tools},
            only_known=self.restricted,
            only_first=isinstance(self.structure, StructureOrCalls),
        )


def tool_use(body: ChatBody, settings: ServerSettings) -> ToolUse:
    choice, tools = body.tool_choice, body.tools
    restricted = isinstance(choice, AllowedTools)
    if isinstance(choice, AllowedTools):
        tools = _among(tools, choice.allowed_tools.tools)
        choice = choice.allowed_tools.mode
    if choice == "none" or (choice == "auto" and not tools):
        return ToolUse(tools, requested_structure(body))
    if choice == "auto":
        if not (settings.auto_tool_choice and settings.tool_call_parser):
            raise ApiError(
                400,
                'tool_choice "auto" needs a server started with --enable-auto-tool-choice and '
                '--tool-call-parser. Or send "required", "none" or a named tool.',
                "tool_choice",
            )
        form = TOOL_CALL_PARSERS[settings.tool_call_parser]
        return ToolUse(tools, _with_free_calls(body, tools, form), form, restricted)
    forced = _among(tools, [choice]) if isinstance(choice, Tool) else tools
    if not forced:
        raise ApiError(400, "tool_choice asks for a tool. Add it to tools.", "tool_choice")
    schema = calls_schema(
        [(tool.function.name, tool.function.parameters) for tool in forced],
        several=choice == "required" and body.parallel_tool_calls,
    )
    return ToolUse(tools, StructuredOutputsParams(json=schema), JSON_LIST)


def _with_free_calls(
    body: ChatBody, tools: list[Tool], form: CallFormat
) -> StructuredOutputsParams | None:
    """A call that is not forced may have any arguments, unless its tool is strict."""
    structure, functions = requested_structure(body), [tool.function for tool in tools]
    call = calls_schema(
        [(f.name, f.parameters if f.strict else {"type": "object"}) for f in functions],
        keys=("arguments", "parameters"),
    )
    if structure and (structure.json or structure.json_object):
        return StructureOrCalls(
            **attrs.asdict(structure, recurse=False),
            form=form,
            call_schema=str(StructuredOutputsParams(json=call).json),
            several=body.parallel_tool_calls,
        )
    if not structure and any(f.strict for f in functions):
        return ProseAndCalls(json=call, form=form)
    return structure


def _among(tools: list[Tool], chosen: list[Tool]) -> list[Tool]:
    names = {tool.function.name for tool in chosen}
    if unknown := names - {tool.function.name for tool in tools}:
        wanted = brief(min(unknown))
        raise ApiError(400, f"tool_choice asks for {wanted}. Add it to tools.", "tool_choice")
    return [tool for tool in tools if tool.function.name in names]
