"""The body of a request for a response."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, Tag

from ...schema import FAIL_FAST, GenerationBody, JsonObject, Object, Switch, Whole, by_type
from ...settings import MAX_MESSAGES, MAX_TOOLS
from .ids import RESPONSE_ID

# Records of what only OpenAI's own servers do.
_HOSTED_CALLS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools"),
)


class ResponseFunction(Object):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None
    defer_loading: Switch = False


class TextFormat(Object):
    type: Literal["text"]


class GrammarFormat(Object):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Object):
    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[
        Annotated[TextFormat, Tag("[text]")] | Annotated[GrammarFormat, Tag("[grammar]")],
        by_type({"text": "[text]", "grammar": "[grammar]"}),
    ] = TextFormat(type="text")
    defer_loading: Switch = False


_Function = Annotated[ResponseFunction, Tag("[function]")]
_Custom = Annotated[CustomTool, Tag("[custom]")]
_OWN_TOOLS: dict[str | None, str] = {"function": "[function]", "custom": "[custom]"}


class Namespace(Object):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: Annotated[list[Annotated[_Function | _Custom, by_type(_OWN_TOOLS)]], FAIL_FAST]


class ToolSearch(Object):
    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: JsonObject | None = None


class HostedTool(Object):
    type: str


ResponseTool = Annotated[
    _Function
    | _Custom
    | Annotated[Namespace, Tag("[namespace]")]
    | Annotated[ToolSearch, Tag("[search]")]
    | Annotated[HostedTool, Tag("[hosted]")],
    by_type(_OWN_TOOLS | {"namespace": "[namespace]", "tool_search": "[search]"}, "[hosted]"),
]
_Tools = Annotated[list[ResponseTool], FAIL_FAST, Field(max_length=MAX_TOOLS)]


class ContentPart(Object):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: str | JsonObject | None = None


_Parts = Annotated[list[ContentPart], FAIL_FAST]


class MessageItem(Object):
    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: str | _Parts


class ReasoningItem(Object):
    type: Literal["reasoning"]
    summary: _Parts = []
    content: _Parts = []
    encrypted_content: str = ""


class FunctionCallItem(Object):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str


class CustomCallItem(Object):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class OutputItem(Object):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: str | _Parts


class SearchCallItem(Object):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: JsonObject = {}


class ToolsItem(Object):
    type: Literal["tool_search_output", "additional_tools"]
    call_id: str = ""
    tools: _Tools


class ItemReference(Object):
    type: Literal["item_reference"]
    id: str


class HostedCallItem(Object):
    type: str = Field(json_schema_extra={"enum": list(_HOSTED_CALLS)})


Item = Annotated[
    Annotated[MessageItem, Tag("[message]")]
    | Annotated[ReasoningItem, Tag("[reasoning]")]
    | Annotated[FunctionCallItem, Tag("[function]")]
    | Annotated[CustomCallItem, Tag("[custom]")]
    | Annotated[OutputItem, Tag("[output]")]
    | Annotated[SearchCallItem, Tag("[search]")]
    | Annotated[ToolsItem, Tag("[tools]")]
    | Annotated[ItemReference, Tag("[reference]")]
    | Annotated[HostedCallItem, Tag("[hosted]")],
    by_type(
        {
            None: "[message]",
            "message": "[message]",
            "reasoning": "[reasoning]",
            "function_call": "[function]",
            "function_call_output": "[output]",
            "custom_tool_call": "[custom]",
            "custom_tool_call_output": "[output]",
            "tool_search_call": "[search]",
            "tool_search_output": "[tools]",
            "additional_tools": "[tools]",
            "item_reference": "[reference]",
            **dict.fromkeys(_HOSTED_CALLS, "[hosted]"),
        }
    ),
]


class ChosenTool(Object):
    type: str
    name: str | None = None
    namespace: str | None = None


class ToolChoiceObject(ChosenTool):
    """One tool, or with the type `allowed_tools` several."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[ChosenTool], FAIL_FAST] = Field([], max_length=MAX_TOOLS)


class AnswerFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    content: JsonObject | None = Field(None, alias="schema")


class TextSettings(Object):
    format: AnswerFormat = AnswerFormat(type="text", schema=None)


class ReasoningSettings(Object):
    effort: str | None = None


class OpenedStream(Object):
    """From a proxy that has sent `response.created` itself, to keep its client waiting."""

    id: str = Field(pattern=RESPONSE_ID)
    events: int = Field(ge=1, lt=1 << 31)


class ResponsesBody(GenerationBody):
    unsupported: ClassVar = {
        "background": (False,),
        "conversation": (),
        "prompt": (),
        "top_logprobs": (0,),
    }
    input: str | Annotated[list[Item], FAIL_FAST, Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: Switch = True
    tools: _Tools = []
    tool_choice: Literal["none", "auto", "required"] | ToolChoiceObject = "auto"
    parallel_tool_calls: Switch = True
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    include: Annotated[list[str], FAIL_FAST] = []
    max_output_tokens: Whole | None = Field(None, ge=1)
    metadata: JsonObject = {}
    chat_template_kwargs: JsonObject = {}
    opened_stream: OpenedStream | None = None
