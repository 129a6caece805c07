"""From a checked body to the engine's requests. It runs on worker threads."""

from collections.abc import Collection, Mapping, Sequence

import attrs

from ...domain import RequestError, SamplingParams, StructuredOutputsParams
from ...domain.chat.tool_calls import TOOL_CALL_PARSERS
from ...domain.checks import brief
from ...domain.requests.context import ContextLengthError
from ...domain.requests.isolation import with_owner, with_salt
from ...engine import Engine, Request
from ...engine.requests.chat_prompt import ChatPrompt, ChatRenderer
from ...engine.requests.token_count import count_past
from ...ports import Message, Tokenizer
from ..http.bodies import check_items
from ..http.client import Client
from ..http.errors import ApiError
from ..settings import MAX_PROMPT_TOKENS, MAX_TEXT_TOKENS, ServerSettings
from .schema import ChatMessage, Conversation, JsonObject, SamplingBody, Tool

_READ_APART = {"logit_bias", "logprobs", "max_tokens", "stop", "structured_outputs"}
_PASSED_ON = tuple(attrs.fields_dict(SamplingParams).keys() - _READ_APART)
_GUIDED = ("json", "regex", "choice", "grammar", "whitespace_pattern")


def sampling_defaults(engine: Engine, settings: ServerSettings) -> JsonObject:
    suggested = engine.default_params if settings.use_generation_config else SamplingParams()
    return attrs.asdict(suggested, recurse=False) | dict(settings.sampling_overrides)


@attrs.define
class PromptReader:
    """One for each HTTP request, whose prompts it counts together."""

    engine: Engine
    settings: ServerSettings
    _defaults: JsonObject
    client: Client
    _group: object = attrs.field(factory=object, init=False)
    _tokens: int = attrs.field(default=0, init=False)

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("The model has no tokenizer.json. Send it token ids as a prompt.")
        return self.engine.tokenizer

    def params(self, body: SamplingBody, **decided: object) -> SamplingParams:
        """The server's defaults, then the body's fields, then what the route has `decided`."""
        given = {name: getattr(body, name) for name in _PASSED_ON}
        given |= {"stop": body.stop or None, "logit_bias": _biases(body.logit_bias)}
        kept = {name: value for name, value in (given | decided).items() if value is not None}
        limit = {"max_tokens": self.settings.sampling_overrides.get("max_tokens")}
        return SamplingParams.from_keywords(self._defaults | limit | kept)

    def render(self, body: Conversation, tools: Sequence[Tool]) -> ChatPrompt:
        self.client.check_present()
        given = (call.function.arguments for each in body.messages for call in each.tool_calls)
        texts = [arguments for arguments in given if isinstance(arguments, str)]
        check_items("The text of the calls' arguments", texts, "[{,")
        variables: dict[str, object] = dict(self.settings.chat_template_kwargs)
        if body.reasoning_effort is not None:
            variables["reasoning_effort"] = body.reasoning_effort
            variables["enable_thinking"] = body.reasoning_effort != "none"
        variables |= body.chat_template_kwargs
        variables |= {
            "tools": [tool.model_dump(exclude_none=True) for tool in tools]
            or variables.get("tools"),
            "documents": body.documents or variables.get("documents"),
            "add_generation_prompt": body.add_generation_prompt and not body.continue_final_message,
            "continue_final_message": body.continue_final_message,
        }
        form = TOOL_CALL_PARSERS[self.settings.tool_call_parser or "hermes"]
        renderer = ChatRenderer(self.tokenizer, self.settings.chat_template, variables, form)
        return renderer.prompt([_message(message) for message in body.messages])

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The text need not fit the context, unlike that of `Engine.prepare`."""
        self.client.check_present()
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The text has a lone surrogate, which is not Unicode.") from None
        limit = max(MAX_TEXT_TOKENS, self.engine.plan.max_model_len)
        if not count_past(self.tokenizer, text, limit):
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
            if len(tokens) <= limit:
                return tokens
        raise RequestError(f"The text has over {limit} tokens. Cut or split it before sending it.")

    def prepare(
        self,
        prompt: str | list[int] | Mapping[str, object],
        params: SamplingParams,
        body: SamplingBody,
        *,
        add_special_tokens: bool,
        keep_tags: Collection[str] = (),
    ) -> Request:
        self.client.check_present()
        context, wanted = self.engine.plan.max_model_len, body.length_limit or 0
        if (keep := body.truncate_prompt_tokens) is not None:
            if isinstance(prompt, Mapping):
                raise ApiError(
                    400,
                    "truncate_prompt_tokens cannot cut embeddings or ranges. Leave it out.",
                    "truncate_prompt_tokens",
                )
            if isinstance(prompt, str):
                prompt = self.encode(prompt, add_special_tokens=add_special_tokens)
            keep = max(1, context - (wanted or 1)) if keep == -1 else keep
            prompt = prompt[max(0, len(prompt) - keep) :]
        request = self.engine.prepare(
            {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt,
            params,
            add_special_tokens=add_special_tokens,
            keep_tags=keep_tags,
        )
        if wanted > (room := context - len(request.token_ids)):
            raise ContextLengthError(
                context,
                f"The prompt has {len(request.token_ids)}, so max_tokens can be at most {room}, "
                f"not {brief(wanted)}.",
            )
        self._tokens += len(request.token_ids)
        if self._tokens * body.n > MAX_PROMPT_TOKENS:
            reason = f"The prompts' tokens times n come to over {MAX_PROMPT_TOKENS}."
            raise ApiError(400, f"{reason} Split the request up.", "n")
        keys = with_owner(with_salt(request.cache_keys, body.cache_salt), self.client.owner)
        return attrs.evolve(request, cache_keys=keys, group=self._group)

    def check_scores(self, params: SamplingParams, copies: int) -> None:
        """The response has the scores of the prompts so far `copies` times."""
        if params.prompt_logprobs is None:
            return
        count = self._tokens * (params.prompt_logprobs + 1) * copies
        if count > (limit := self.settings.max_buffered_tokens):
            raise ApiError(
                400,
                f"The response would have {count} log-probabilities of prompts or more, and the "
                f"limit is {limit}. Ask for fewer, lower n, or raise --max-buffered-tokens.",
                "prompt_logprobs",
            )


def requested_structure(body: SamplingBody) -> StructuredOutputsParams | None:
    """From `structured_outputs`, its older `guided_` spelling, or `response_format`."""
    guided = {name: getattr(body, f"guided_{name}") for name in _GUIDED}
    sources: list[JsonObject] = [guided, body.structured_outputs or {}]
    if (form := body.response_format) and form.type != "text":
        if form.type == "json_schema" and form.json_schema is None:
            raise ApiError(400, "response_format needs its json_schema.", "response_format")
        schemas = [form.json_schema.content] if form.json_schema else []
        schemas += [form.content] if form.content else []
        sources += [{"json": schema} for schema in schemas] or [{"json_object": True}]
    merged: JsonObject = {}
    for name, value in (item for source in sources for item in source.items()):
        if value is not None and value is not False and merged.setdefault(name, value) != value:
            raise RequestError(f"The structured output's {name} is given twice. Keep one.")
    return StructuredOutputsParams.from_keywords(merged) if merged else None


def _biases(biases: Mapping[str, float] | None) -> dict[int, float] | None:
    try:
        return {int(token): bias for token, bias in biases.items()} if biases else None
    except ValueError:
        raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias") from None


def _message(message: ChatMessage) -> Message:
    if message.role != "assistant" and "content" not in message.model_fields_set:
        raise ApiError(400, f"A {brief(message.role)} message needs its content.", "messages")
    values = message.model_dump(exclude=None if message.tool_calls else {"tool_calls"})
    if message.role == "developer":
        values["role"] = "system"
    return values
