"""The bodies of requests. Types are checked here, and the ranges of sampling in the domain."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, model_validator

from ..settings import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_EDITED_TOKENS,
    MAX_MESSAGES,
    MAX_N,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)

JsonObject = dict[str, Any]
_Phrase = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
# A long list of wrong items must not become a long list of errors.
_FAIL_FAST = Field(fail_fast=True)
_Ids = Annotated[list[int], _FAIL_FAST]
_IdLists = Annotated[list[_Ids], _FAIL_FAST]
_Texts = Annotated[list[str], _FAIL_FAST]


def _no_switch(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it must be a number, not true or false")
    return value


def _count_of_logprobs(value: object) -> object:
    return None if value is False else 1 if value is True else value


def _few_keys(value: object) -> object:
    """pydantic would first make an error for each wrong item."""
    if isinstance(value, dict) and len(value) > MAX_EDITED_TOKENS:
        raise ValueError(f"it may have at most {MAX_EDITED_TOKENS} keys")
    return value


# As in vLLM, a scalar may come as 4.0 or "4", and a switch as 0 or "false". Token ids may not.
_Whole = Annotated[int, Strict(False), BeforeValidator(_no_switch)]
_Real = Annotated[float, Strict(False), BeforeValidator(_no_switch)]
_Switch = Annotated[bool, Strict(False)]
_Logprobs = Annotated[_Whole | None, BeforeValidator(_count_of_logprobs)]


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, values: object) -> object:
        if not isinstance(values, dict):
            return values
        return {name: value for name, value in values.items() if value is not None}


class Body(_Object):
    model: str | None = None


class StreamOptions(_Object):
    include_usage: _Switch = False
    continuous_usage_stats: _Switch = False


class NamedSchema(_Object):
    content: JsonObject = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    content: JsonObject | None = Field(None, alias="schema")


class TransferParams(_Object):
    do_remote_decode: _Switch = False
    do_remote_prefill: _Switch = False
    remote_engine_id: str | None = None
    remote_request_id: str | None = None


class ReleaseBody(Body):
    kv_transfer_params: TransferParams


class SamplingBody(Body):
    """What the two routes that generate have in common."""

    n: _Whole = Field(1, ge=1, le=MAX_N)
    temperature: _Real | None = None
    top_p: _Real | None = None
    top_k: _Whole | None = None
    min_p: _Real | None = None
    presence_penalty: _Real | None = None
    frequency_penalty: _Real | None = None
    repetition_penalty: _Real | None = None
    logit_bias: Annotated[dict[str, _Real], BeforeValidator(_few_keys)] | None = Field(
        None, max_length=MAX_EDITED_TOKENS
    )
    seed: _Whole | None = None
    max_tokens: _Whole | None = None
    max_completion_tokens: _Whole | None = None
    min_tokens: _Whole | None = None
    stop: Annotated[list[_Phrase], Field(max_length=MAX_STOPS)] | _Phrase | None = None
    stop_token_ids: Annotated[_Ids, Field(max_length=MAX_EDITED_TOKENS)] | None = None
    include_stop_str_in_output: _Switch | None = None
    ignore_eos: _Switch | None = None
    skip_special_tokens: _Switch | None = None
    prompt_logprobs: _Logprobs = None
    allowed_token_ids: Annotated[_Ids, Field(max_length=MAX_ALLOWED_TOKENS)] | None = None
    bad_words: Annotated[list[_Phrase], Field(max_length=MAX_BAD_WORDS)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Annotated[dict[_Phrase, Any], BeforeValidator(_few_keys)] | None = None
    guided_json: JsonObject | str | None = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], _FAIL_FAST] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    truncate_prompt_tokens: _Whole | None = Field(None, ge=-1)
    echo: _Switch = False
    stream: _Switch = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: _Switch = False
    return_tokens_as_token_ids: _Switch = False
    cache_salt: str | None = Field(None, min_length=1, max_length=MAX_SALT_LENGTH, repr=False)
    kv_transfer_params: TransferParams = TransferParams()

    @property
    def length_limit(self) -> int | None:
        return self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens


class CompletionBody(SamplingBody):
    prompt: str | _Ids | _Texts | _IdLists | None = None
    prompt_embeds: str | _Texts | None = None
    prompt_is_token_ids: Annotated[list[bool], _FAIL_FAST] | None = None
    bidirectional_ranges: _IdLists | None = None
    logprobs: _Logprobs = None
    add_special_tokens: _Switch = True


class Function(_Object):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"] = "function"
    function: Function


class ToolSubset(_Object):
    mode: Literal["auto", "required"]
    tools: list[Tool] = Field(max_length=MAX_TOOLS)


class AllowedTools(_Object):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class PastFunction(_Object):
    name: str
    arguments: str | JsonObject = ""


class PastCall(_Object):
    function: PastFunction


class ChatMessage(_Object):
    role: str
    content: str | Annotated[list[JsonObject], _FAIL_FAST] = ""
    tool_calls: Annotated[list[PastCall], _FAIL_FAST] = []


class Conversation(Body):
    messages: Annotated[list[ChatMessage], _FAIL_FAST] = Field(
        min_length=1, max_length=MAX_MESSAGES
    )
    tools: list[Tool] = Field([], max_length=MAX_TOOLS)
    documents: Annotated[list[JsonObject], _FAIL_FAST] | None = Field(None, max_length=MAX_MESSAGES)
    reasoning_effort: str | None = None
    add_generation_prompt: _Switch = True
    continue_final_message: _Switch = False
    add_special_tokens: _Switch = False
    chat_template_kwargs: JsonObject = {}


class ChatBody(SamplingBody, Conversation):
    logprobs: _Switch = False
    top_logprobs: _Whole = 0
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools = "auto"
    parallel_tool_calls: _Switch = True
    include_reasoning: _Switch = True


class TokenizeText(Body):
    prompt: str
    add_special_tokens: _Switch = True
    return_token_strs: _Switch = False


class TokenizeChat(Conversation):
    return_token_strs: _Switch = False


class DetokenizeBody(Body):
    tokens: _Ids
