"""From a checked body to the engine's requests. It runs on worker threads."""

from collections.abc import Mapping

import attrs

from ..domain import RequestError, SamplingParams
from ..domain.chat.conversation import Conversation
from ..domain.chat.images import image_sources, prompt_with_images
from ..domain.chat.messages import tool_calls
from ..domain.chat.reply import Reply
from ..domain.checks import unicode_text
from ..domain.requests.isolation import with_owner, with_salt
from ..engine import Engine, Request
from ..engine.pooling.core import PoolingEngine
from ..engine.requests.chat_template import ChatPrompt, ChatTemplate
from ..engine.requests.token_count import count_past
from ..models.lora.adapter import Lora
from ..ports import Tokenizer
from .http.bodies import check_items
from .http.client import Client
from .http.errors import ApiError
from .schema import GenerationBody, JsonObject
from .settings import MAX_PROMPT_TOKENS, MAX_TEXT_TOKENS, ServerSettings

_READ_APART = {"logit_bias", "logprobs", "max_tokens", "stop", "structured_outputs"}
_PASSED_ON = attrs.fields_dict(SamplingParams).keys() - _READ_APART


def sampling_defaults(engine: Engine, settings: ServerSettings) -> JsonObject:
    suggested = engine.default_params if settings.use_generation_config else SamplingParams()
    return attrs.asdict(suggested, recurse=False) | dict(settings.sampling_overrides)


def effort_variables(effort: str | None) -> JsonObject:
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )


@attrs.define
class TextReader:
    """What the tokenizer's routes need, of any kind of model."""

    engine: Engine | PoolingEngine
    settings: ServerSettings
    client: Client

    @property
    def tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise _no_tokenizer()
        return self.engine.tokenizer

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The text need not fit the context, unlike that of `Engine.prepare`."""
        self.client.check_present()
        unicode_text("The text", text)
        limit = max(MAX_TEXT_TOKENS, self.engine.plan.max_model_len)
        if not count_past(self.tokenizer, text, limit):
            tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
            if len(tokens) <= limit:
                return tokens
        raise RequestError(f"The text has over {limit} tokens. Cut or split it before sending it.")


@attrs.define
class PromptReader(TextReader):
    """One for each HTTP request, whose prompts it counts together."""

    engine: Engine
    settings: ServerSettings
    _defaults: JsonObject
    _template: ChatTemplate | None
    client: Client
    _loras: Mapping[str | None, Lora]
    conversation: Conversation | None = attrs.field(default=None, init=False)
    """Once it has been rendered."""
    _group: object = attrs.field(factory=object, init=False)
    _tokens: int = attrs.field(default=0, init=False)

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise _no_tokenizer()
        return self._template

    def model_name(self, body: GenerationBody) -> str:
        """What the answer calls its model."""
        return str(body.model) if body.model in self._loras else self.settings.names[0]

    @property
    def takes_images(self) -> bool:
        return self.engine.plan.model.vision is not None

    def params(self, body: GenerationBody, **decided: object) -> SamplingParams:
        """The server's defaults, then the body's fields, then what the route has `decided`."""
        given = {name: getattr(body, name) for name in _PASSED_ON & type(body).model_fields.keys()}
        given |= {"stop": body.stop or None, "logit_bias": _biases(body.logit_bias)}
        values = self._defaults | {"max_tokens": self.settings.sampling_overrides.get("max_tokens")}
        for layer in (given, decided):
            values |= {name: value for name, value in layer.items() if value is not None}
        return SamplingParams.from_keywords(values)

    def render(self, conversation: Conversation) -> ChatPrompt:
        self.client.check_present()
        calls = (
            call.get("function") for turn in conversation.messages for call in tool_calls(turn)
        )
        given = (call.get("arguments") for call in calls if isinstance(call, Mapping))
        texts = [arguments for arguments in given if isinstance(arguments, str)]
        check_items("The text of the calls' arguments", texts, "[{,")
        variables = {**self.settings.chat_template_kwargs, **conversation.variables}
        for name in ("tools", "documents"):
            variables[name] = variables.get(name) or self.settings.chat_template_kwargs.get(name)
        self.conversation = attrs.evolve(conversation, variables=variables)
        return self.template.prompt(self.conversation)

    def chat_prompt(self, conversation: Conversation) -> tuple[str | Mapping[str, object], Reply]:
        text, reply = self.render(conversation)
        prompt = prompt_with_images(text, conversation.messages)
        return prompt if len(prompt) > 1 else text, reply

    def chat_text(self, conversation: Conversation) -> str:
        """With the tokens that hold its images' places."""
        text, images = self.render(conversation).text, image_sources(conversation.messages)
        return self.engine.expand_images(text, images) if images else text

    def prepare_chat(
        self, conversation: Conversation, params: SamplingParams, body: GenerationBody
    ) -> Request:
        prompt, reply = self.chat_prompt(conversation)
        return self.prepare(prompt, params, body, add_special_tokens=False, reply=reply)

    def prepare(
        self,
        prompt: str | list[int] | Mapping[str, object],
        params: SamplingParams,
        body: GenerationBody,
        *,
        add_special_tokens: bool,
        reply: Reply | None = None,
    ) -> Request:
        self.client.check_present()
        request = self.engine.prepare(
            {"prompt_token_ids": prompt} if isinstance(prompt, list) else prompt,
            params,
            add_special_tokens=add_special_tokens,
            reply=reply,
            lora_request=self._loras.get(body.model),
        )
        self._tokens += len(request.token_ids)
        if self._tokens * params.n > MAX_PROMPT_TOKENS:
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


def _no_tokenizer() -> RequestError:
    return RequestError("The model has no tokenizer. Send token ids, or serve it with --tokenizer.")


def _biases(biases: Mapping[str, float] | None) -> dict[int, float] | None:
    try:
        return {int(token): bias for token, bias in biases.items()} if biases else None
    except ValueError:
        raise ApiError(400, "The keys of logit_bias must be token ids.", "logit_bias") from None
