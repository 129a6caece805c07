"""The bodies of chat, completions and the routes for tokens."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..schema import (
    FAIL_FAST,
    Body,
    GenerationBody,
    Ids,
    JsonObject,
    Object,
    Phrase,
    Switch,
    Whole,
    few_keys,
)
from ..settings import MAX_MESSAGES, MAX_N, MAX_TOOLS

_IdLists = Annotated[list[Ids], FAIL_FAST]
_Texts = Annotated[list[str], FAIL_FAST]


def _count_of_logprobs(value: object) -> object:
    return None if value is False else 1 if value is True else value


_Logprobs = Annotated[Whole | None, BeforeValidator(_count_of_logprobs)]


class StreamOptions(Object):
    include_usage: Switch = False
    continuous_usage_stats: Switch = False


class NamedSchema(Object):
    content: JsonObject = Field(alias="schema")


class ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: JsonObject | None = Field(None, alias="schema")


class SamplingBody(GenerationBody):
    """What chat and completions have in common."""

    n: Whole = Field(1, ge=1, le=MAX_N)
    max_tokens: Whole | None = None
    max_completion_tokens: Whole | None = None
    prompt_logprobs: _Logprobs = None
    response_format: ResponseFormat | None = None
    structured_outputs: Annotated[dict[Phrase, Any], BeforeValidator(few_keys)] | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], FAIL_FAST] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    truncate_prompt_tokens: Whole | None = Field(None, ge=-1)
    echo: Switch = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: Switch = False
    return_tokens_as_token_ids: Switch = False

    @property
    def shows_prompt(self) -> bool:
        return self.echo or self.return_token_ids or self.prompt_logprobs is not None

    @property
    def length_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionBody(SamplingBody):
    prompt: str | Ids | _Texts | _IdLists | None = None
    prompt_embeds: str | _Texts | None = None
    prompt_is_token_ids: Annotated[list[bool], FAIL_FAST] | None = None
    bidirectional_ranges: _IdLists | None = None
    logprobs: _Logprobs = None
    add_special_tokens: Switch = True


class Function(Object):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class ChatTool(Object):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(Object):
    mode: Literal["auto", "required"]
    tools: list[ChatTool] = Field(max_length=MAX_TOOLS)


class AllowedTools(Object):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class PastFunction(Object):
    name: str
    arguments: str | JsonObject = ""


class PastCall(Object):
    function: PastFunction


class ChatMessage(Object):
    role: str
    content: str | Annotated[list[JsonObject], FAIL_FAST] = ""
    tool_calls: Annotated[list[PastCall], FAIL_FAST] = []


class ConversationBody(Body):
    messages: Annotated[list[ChatMessage], FAIL_FAST] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: list[ChatTool] = Field([], max_length=MAX_TOOLS)
    documents: Annotated[list[JsonObject], FAIL_FAST] | None = Field(None, max_length=MAX_MESSAGES)
    reasoning_effort: str | None = None
    add_generation_prompt: Switch = True
    continue_final_message: Switch = False
    add_special_tokens: Switch = False
    chat_template_kwargs: JsonObject = {}


class ChatBody(SamplingBody, ConversationBody):
    logprobs: Switch = False
    top_logprobs: Whole = 0
    tool_choice: Literal["none", "auto", "required"] | ChatTool | AllowedTools = "auto"
    parallel_tool_calls: Switch = True
    include_reasoning: Switch = True


class TokenizeText(Body):
    prompt: str
    add_special_tokens: Switch = True
    return_token_strs: Switch = False


class TokenizeChat(ConversationBody):
    return_token_strs: Switch = False


class DetokenizeBody(Body):
    tokens: Ids
