"""Turning what a caller hands in into a checked request. All of it is safe on any thread."""

import contextlib
import functools
import operator
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol, cast

import attrs
import numpy as np

from ...domain.cache.keys import CacheKey
from ...domain.cache.resume import message_ends
from ...domain.chat.parser import ReplyParser
from ...domain.chat.reply import Phase, Reply
from ...domain.checks import as_list, brief, unicode_text, whole_number
from ...domain.errors import RequestError
from ...domain.requests.context import ContextLengthError
from ...domain.requests.isolation import with_salt
from ...domain.requests.sampling import SamplingParams
from ...domain.requests.structured import StructuredOutputsParams
from ...models.lora.adapter import Lora
from ...ports import GrammarCompiler, Matcher, Tokenizer
from ..images.prompt import ImageReader, PromptImages, given_images, no_images
from .bad_words import BadWords
from .chat_template import call_id
from .logit_edits import LogitEdits
from .prompt_embeds import PromptEmbeds, Ranges, cache_keys, read_embeds, read_ranges
from .thinking_budget import ThinkingBudget
from .token_count import count_past
from .token_filter import TokenFilter, token_bits
from .vocabulary import Vocabulary

Prompt = str | Mapping[str, object]
"""Text, `{"prompt": text}` or `{"prompt_token_ids": ids}`; see docs/guides/usage.md too.

A dict may also have a `cache_salt`, and `multi_modal_data`.
"""

Export = Callable[[tuple[int, ...], Callable[[], None]], None]
"""Is handed the blocks of a computed prompt, and what releases them. It must not wait."""

_Shape = StructuredOutputsParams | Reply
_EMBED_FIELDS = {"prompt_embeds", "prompt_token_ids", "prompt_is_token_ids"}
_RANGES = "bidirectional_ranges"
_FILTERS_KEPT = 8


class Fetch(Protocol):
    """Brings a prompt's cache from elsewhere. One of the two is called, and neither may wait."""

    def start(self, blocks: tuple[int, ...], first: int, end: int) -> Future[None]:
        """Fills those positions. The blocks are held until it ends. If it fails, they are run."""

    def decline(self) -> None: ...


@attrs.frozen
class Request:
    """A prompt and its settings, known to be fit for the engine that prepared them.

    Only `Engine.prepare` makes one, and only its first three fields are public.
    """

    text: str | None
    token_ids: tuple[int, ...]
    params: SamplingParams
    filter: TokenFilter | None = attrs.field(eq=False, repr=False)
    reader: "RequestReader" = attrs.field(eq=False, repr=False)
    embeds: PromptEmbeds | None = attrs.field(eq=False, repr=False)
    ranges: Ranges = attrs.field(repr=False)
    cache_keys: tuple[CacheKey, ...] = attrs.field(repr=False)
    ends: frozenset[int] = attrs.field(repr=False)
    """The tokens that end an answer."""
    edits: LogitEdits = attrs.field(eq=False, repr=False)
    """As at an answer's start. They are made here, so that no step waits for them."""
    group: object = attrs.field(factory=object, eq=False, repr=False)
    """Requests that came as one have the same, and take turns with the others as one."""
    export: Export | None = attrs.field(default=None, eq=False, repr=False)
    fetch: Fetch | None = attrs.field(default=None, eq=False, repr=False)
    hidden: frozenset[int] = attrs.field(default=frozenset(), repr=False)
    """The tokens that the answer's text leaves out."""
    reply: Reply | None = attrs.field(default=None, repr=False)
    """Only a conversation has one."""
    message_ends: tuple[int, ...] = attrs.field(default=(), repr=False)
    lora: Lora | None = attrs.field(default=None, repr=False)
    images: PromptImages | None = attrs.field(default=None, eq=False, repr=False)

    def parser(self) -> ReplyParser:
        """For one of a conversation's answers."""
        assert self.reply
        return ReplyParser(self.reply, call_id)

    @property
    def real_ids(self) -> Sequence[int]:
        """Without the places that an embedding fills."""
        return _real_ids(self.token_ids, self.embeds)


@attrs.frozen(kw_only=True, slots=False)
class RequestReader:
    tokenizer: Tokenizer | None
    vocab_size: int
    max_model_len: int
    end_ids: Collection[int] = ()
    finds_messages: bool = False
    """Whether the cache needs to know where they end."""
    grammars: GrammarCompiler | None = None
    embed_width: int | None = None
    """None unless prompts may be embeddings."""
    widest_range: int | None = None
    """None unless prompts may have ranges."""
    images: ImageReader | None = None

    def read(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        add_special_tokens: bool,
        reply: Reply | None = None,
    ) -> Request:
        self._check_params(params)
        given, params = params, params.snapshot()
        spans = salt = embeds = images = None
        pictures: Sequence[object] = ()
        if isinstance(prompt, Mapping):
            prompt = dict(prompt)
            spans, salt = prompt.pop(_RANGES, None), prompt.pop("cache_salt", None)
            pictures = given_images(prompt.pop("multi_modal_data", None))
        if pictures:
            if spans is not None:
                raise RequestError(f"A prompt with images takes no {_RANGES}. Leave them out.")
            text, ids, images = self._with_images(prompt, pictures, add_special_tokens)
            spans = images.spans or None
        elif isinstance(prompt, Mapping) and {"prompt_embeds"} <= set(prompt) <= _EMBED_FIELDS:
            text, (ids, embeds) = None, self._embedded(prompt, params)
        else:
            text, ids = self._tokens(prompt, add_special_tokens)
        if spans is not None and self.widest_range is None:
            raise _not_enabled(_RANGES)
        ranges = read_ranges(spans, len(ids), self.widest_range or 0)
        if ranges and params.prompt_logprobs is not None:
            raise RequestError(
                "A token in a range sees what follows it. Leave out prompt_logprobs."
            )
        keys = images.cache_keys(ids) if images else ids
        keys = with_salt(cache_keys(keys, embeds, ranges) if embeds or ranges else keys, salt)
        if reply and not reply.choice.required:
            reply = attrs.evolve(reply, structure=params.structured_outputs)
        shape = self._shape(params, reply)
        hidden = frozenset() if shape else self._hidden(params, reply)
        token_filter = self._shared_filter((id(given), given), params, hidden, shape, reply)
        endless = params.ignore_eos and shape is None
        ends = frozenset((*(params.stop_token_ids or ()), *(() if endless else self.end_ids)))
        edits = LogitEdits(params, _real_ids(ids, embeds), ends)
        return Request(
            *(text, ids, params, token_filter, self, embeds, ranges, keys, ends, edits),
            hidden=hidden,
            reply=reply,
            images=images,
            message_ends=(
                message_ends(ids, self.end_ids, self._special) if self.finds_messages else ()
            ),
        )

    @functools.cached_property
    def _shared_filter(self) -> Callable[..., TokenFilter | None]:
        """Built once for a call's prompts. It goes by identity, so no other client's is found."""
        return functools.lru_cache(_FILTERS_KEPT)(lambda _, *given: self._filter(*given))

    def _shape(self, params: SamplingParams, reply: Reply | None) -> _Shape | None:
        """What a grammar has to enforce."""
        if reply is None:
            return params.structured_outputs
        if reply.choice.required:
            return reply
        if structure := reply.structure:
            calls = reply.choice.tools and reply.is_json_or_calls
            reasons = reply.reasoning and not structure.reasoning_markers
            return reply if calls or reasons else structure
        # Calls that cannot be held to their tools are still looked for.
        held = self.grammars and self.end_ids and not params.ignore_eos
        return reply if reply.choice.tools and held else None

    def _hidden(self, params: SamplingParams, reply: Reply | None) -> frozenset[int]:
        """Where there is no grammar, which reads every token that it allows as text."""
        if not params.skip_special_tokens:
            return frozenset()
        kept = reply.format.spelling if reply else ""
        return frozenset(
            t for t, text in self._special.items() if len(text) < 2 or text not in kept
        )

    @functools.cached_property
    def _special(self) -> dict[int, str]:
        tokenizer = self.tokenizer
        return {t: tokenizer.decode([t]) for t in tokenizer.special_ids} if tokenizer else {}

    @functools.cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.need_tokenizer("bad_words"), self.vocab_size)

    def _embedded(
        self, prompt: Mapping[str, object], params: SamplingParams
    ) -> tuple[tuple[int, ...], PromptEmbeds]:
        if self.embed_width is None:
            raise _not_enabled("prompt_embeds")
        if params.prompt_logprobs is not None:
            raise RequestError("prompt_embeds have no tokens to score. Leave out prompt_logprobs.")
        embeds = read_embeds(prompt, self.embed_width, self.max_model_len - 1)
        ids = self._checked_ids(prompt.get("prompt_token_ids", [0] * len(embeds.rows)))
        if len(ids) != len(embeds.rows):
            raise RequestError(
                f"There are {len(ids)} prompt_token_ids and {len(embeds.rows)} prompt_embeds. "
                "Give one of each for every position."
            )
        return ids, embeds

    def _tokens(
        self, prompt: Prompt, add_special_tokens: bool
    ) -> tuple[str | None, tuple[int, ...]]:
        if isinstance(prompt, Mapping) and set(prompt) - {"prompt"} == {"prompt_token_ids"}:
            return None, self._checked_ids(prompt["prompt_token_ids"])
        text = prompt.get("prompt") if isinstance(prompt, Mapping) and len(prompt) == 1 else prompt
        if not isinstance(text, str):
            raise RequestError(
                f'A prompt is a string or {{"prompt_token_ids": [...]}}, not {brief(prompt)}.'
            )
        return text, self._checked_ids(self._encode(text, add_special_tokens))

    def _with_images(
        self, prompt: Prompt, given: Sequence[object], add_special_tokens: bool
    ) -> tuple[str | None, tuple[int, ...], PromptImages]:
        reader, (text, ids) = self.need_images(), self._tokens(prompt, add_special_tokens)
        images = reader.read(given)
        if text is None:
            ids = self._checked_ids(reader.expand_ids(ids, images))
        else:
            text = reader.marked(text, len(images))
            _, ids = self._tokens(reader.expand_text(text, images), add_special_tokens)
        return text, ids, reader.place(ids, images)

    def need_images(self) -> ImageReader:
        self.need_tokenizer("An image")
        if self.images is None:
            raise no_images()
        return self.images

    def need_tokenizer(self, feature: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(
                f"{feature} needs a tokenizer, and the model has no tokenizer.json. Name one "
                "with --tokenizer, or use token ids."
            )
        return self.tokenizer

    def _check_params(self, params: object) -> None:
        if not isinstance(params, SamplingParams):
            raise RequestError(f"Sampling settings must be a SamplingParams, not {brief(params)}.")
        if params.stop:
            self.need_tokenizer("A stop string")
        for token in params.stop_token_ids or ():
            self._check_id("A stop token id", token)
        for token in params.logit_bias or ():
            self._check_id("A logit_bias token id", token)

    def _filter(
        self,
        params: SamplingParams,
        hidden: frozenset[int],
        shape: _Shape | None,
        reply: Reply | None,
    ) -> TokenFilter | None:
        budget = self._budget(params.thinking_token_budget, reply)
        if not (params.allowed_token_ids or params.bad_words or shape or budget):
            return None
        allowed = params.allowed_token_ids
        self._check_id("An allowed token id", max(allowed or (0,)))
        words = {word.lstrip() or word for word in params.bad_words or ()}
        ends = {*self.end_ids, *(params.stop_token_ids or ())}
        # An end token adds no text, unless the answer may run past it or show it.
        if shape:
            hidden = frozenset(ends & self._special.keys())
        elif not (params.ignore_eos or params.include_stop_str_in_output):
            hidden |= ends
        bits = token_bits(allowed) if allowed else (1 << self.vocab_size) - 1
        bad_words = BadWords(words, self._vocabulary, hidden) if words else None
        return TokenFilter(
            bits & ~bad_words.always if bad_words else bits,
            bad_words,
            self._matcher(shape, words, ends) if shape else None,
            budget,
            allows_all=not (allowed or words),
        )

    def _budget(self, tokens: int | None, reply: Reply | None) -> ThinkingBudget | None:
        if tokens is not None and reply is None:
            raise RequestError("thinking_token_budget is only for a chat. Leave it out.")
        if tokens is None or reply is None or reply.reasoning is None:
            return None
        begun = reply.phase is Phase.REASONING
        return ThinkingBudget(self.need_tokenizer("Chat"), reply.reasoning, tokens, begun)

    def _matcher(self, shape: _Shape, bad_words: Collection[str], ends: Collection[int]) -> Matcher:
        self.need_tokenizer("Structured output")
        if self.grammars is None:
            raise RequestError("Structured output needs a tokenizer that is an OpenTokenizer.")
        # A choice with a bad word could be begun, and never finished.
        structure = shape.structure if isinstance(shape, Reply) else shape
        choices = (structure and structure.choice) or ()
        if structure and (fit := [c for c in choices if not any(w in c for w in bad_words)]):
            fewer = attrs.evolve(structure, choice=fit)
            shape = attrs.evolve(shape, structure=fewer) if isinstance(shape, Reply) else fewer
        return self.grammars.compile(shape, ends)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.need_tokenizer("A text prompt")
        if not text:
            return []
        unicode_text("The prompt", text)
        if at_least := count_past(tokenizer, text, self.max_model_len):
            raise self._too_long(at_least, "more than ")
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def _checked_ids(self, ids: object) -> tuple[int, ...]:
        tokens = as_list(ids)
        if tokens is None:
            raise RequestError(f"prompt_token_ids must be a list of integers, not {brief(ids)}.")
        if not tokens:
            raise RequestError("The prompt is empty. Give at least one token.")
        if len(tokens) >= self.max_model_len:
            raise self._too_long(len(tokens))
        if operator.countOf(map(type, tokens), int) == len(tokens):
            whole = tuple(cast(list[int], tokens))
            with contextlib.suppress(OverflowError):  # one is negative, or huge
                if np.asarray(array("I", whole)).max() < self.vocab_size:
                    return whole
        return tuple(self._check_id("A prompt token id", token) for token in tokens)

    def _check_id(self, name: str, token: object) -> int:
        return whole_number(name, token, 0, self.vocab_size - 1, RequestError)

    def _too_long(self, count: int, about: str = "") -> RequestError:
        return ContextLengthError(
            self.max_model_len,
            count,
            f"The prompt has {about}{count} tokens, and max_model_len is {self.max_model_len}, "
            "answer included. Shorten it, or raise --max-model-len if the model allows.",
        )


def _real_ids(ids: Sequence[int], embeds: PromptEmbeds | None) -> Sequence[int]:
    if embeds is None:
        return ids
    return [token for token, given in zip(ids, embeds.given, strict=True) if not given]


def _not_enabled(field: str) -> RequestError:
    return RequestError(f"This engine takes no {field}. Run with --enable-prompt-embeds.")
