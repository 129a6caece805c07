"""The bodies of Anthropic's requests."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, Tag

from ..schema import (
    FAIL_FAST,
    Body,
    GenerationBody,
    JsonObject,
    Object,
    Phrase,
    Switch,
    Unsupported,
    Whole,
    by_type,
)
from ..settings import MAX_MESSAGES, MAX_STOPS, MAX_TOOLS


class TextBlock(Object):
    type: Literal["text"]
    text: str


class ThinkingBlock(Object):
    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Object):
    type: Literal["tool_use"]
    id: str
    name: str
    input: JsonObject


class ToolReference(Object):
    type: Literal["tool_reference"]
    tool_name: str


class OtherBlock(Object):
    type: str


class ToolResultBlock(Object):
    type: Literal["tool_result"]
    tool_use_id: str
    is_error: Switch = False
    content: (
        str
        | Annotated[
            list[
                Annotated[
                    Annotated[TextBlock, Tag("[text]")]
                    | Annotated[ToolReference, Tag("[reference]")]
                    | Annotated[OtherBlock, Tag("[other]")],
                    by_type({"text": "[text]", "tool_reference": "[reference]"}, "[other]"),
                ]
            ],
            FAIL_FAST,
        ]
    ) = ""


class ToolDefinition(Object):
    type: str = "custom"
    """Any other is one of Anthropic's own, which is passed over."""
    name: str = ""
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    defer_loading: Switch = False


class ChangedTool(Object):
    name: str = ""
    definition: ToolDefinition | None = None


class ToolChangeBlock(Object):
    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


Block = Annotated[
    Annotated[TextBlock, Tag("[text]")]
    | Annotated[ThinkingBlock, Tag("[thinking]")]
    | Annotated[ToolUseBlock, Tag("[use]")]
    | Annotated[ToolResultBlock, Tag("[result]")]
    | Annotated[ToolChangeBlock, Tag("[change]")]
    | Annotated[OtherBlock, Tag("[other]")],
    by_type(
        {
            "text": "[text]",
            "thinking": "[thinking]",
            "tool_use": "[use]",
            "tool_result": "[result]",
            "tool_addition": "[change]",
            "tool_removal": "[change]",
        },
        "[other]",
    ),
]


class InputMessage(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[Block], FAIL_FAST]


class ToolChoiceParam(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: Switch = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Whole | None = Field(None, ge=0)


class OutputFormat(Object):
    type: Literal["json_schema"]
    content: JsonObject = Field(alias="schema")


class OutputConfig(Object):
    effort: str | None = None
    format: OutputFormat | None = None


class Thread(Object):
    type: Literal["create", "continue"]


class CountTokensBody(Body):
    unsupported: ClassVar[Unsupported] = {"container": (), "mcp_servers": ([],)}
    messages: Annotated[list[InputMessage], FAIL_FAST] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    system: str | Annotated[list[TextBlock], FAIL_FAST] = ""
    tools: Annotated[list[ToolDefinition], FAIL_FAST] = Field([], max_length=MAX_TOOLS)
    tool_choice: ToolChoiceParam = ToolChoiceParam(type="auto")
    thinking: Thinking | None = None
    thread: Thread | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    chat_template_kwargs: JsonObject = {}


class MessagesBody(GenerationBody, CountTokensBody):
    unsupported: ClassVar[Unsupported] = {**CountTokensBody.unsupported, "compaction": ()}
    max_tokens: Whole = Field(ge=1)
    stop_sequences: list[Annotated[Phrase, Field(min_length=1)]] = Field([], max_length=MAX_STOPS)
