"""How a request picks its tokens and when it ends."""

import copy
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypedDict, Unpack

import attrs

from ..checks import brief, known_names, real_number, switch, whole_number
from ..errors import RequestError
from .structured import StructuredOutputsParams

MAX_LOGPROBS = 20
MAX_CHOICES = 16_384


class RequestOutputKind(enum.Enum):
    """What `AsyncLLM.generate` yields: all so far, what is new, or only the whole."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class SamplingKeywords(TypedDict, total=False):
    """The fields of `SamplingParams`, for `replace`. A test keeps the two in step."""

    n: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    max_tokens: int | None
    min_tokens: int
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool
    ignore_eos: bool
    skip_special_tokens: bool
    logprobs: int | None
    prompt_logprobs: int | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    structured_outputs: StructuredOutputsParams | None
    thinking_token_budget: int | None
    output_kind: RequestOutputKind
    detokenize: bool
    spaces_between_special_tokens: bool


def _checked(_: object, field: "attrs.Attribute[object]", value: object) -> object:
    """A private, immutable copy: the caller's list may change while the request runs."""
    name = field.name
    return None if value is None and name in _OPTIONAL else _CHECKS[name](name, value)


@attrs.define(kw_only=True, unsafe_hash=True, on_setattr=_checked)
class SamplingParams:
    """A request's settings, under vLLM's names. A bad value is refused as it is given or set."""

    n: int = 1
    temperature: float = 1.0
    """0 takes the likeliest token."""
    top_k: int = 0
    """0 or -1 keeps every token."""
    top_p: float = 1.0
    """0 takes the likeliest token."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    """Counts the prompt too; the other two penalties count only the answer."""
    logit_bias: Mapping[int, float] | None = attrs.field(default=None, hash=False)
    seed: int | None = None
    max_tokens: int | None = 16
    """None runs to the end of the context."""
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    """Report each chosen token's log-probability, and this many of the likeliest."""
    prompt_logprobs: int | None = None
    allowed_token_ids: Sequence[int] | None = attrs.field(default=None, hash=False)
    bad_words: Sequence[str] | None = None
    """Strings that the answer never contains, even inside a longer word."""
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    """In a chat, the reasoning is closed after this many tokens."""
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    detokenize: bool = True
    """Ignored, like the next: the text is always there, as the tokenizer decodes it."""
    spaces_between_special_tokens: bool = True

    def __attrs_post_init__(self) -> None:
        for name in attrs.fields_dict(SamplingParams):
            setattr(self, name, getattr(self, name))
        self._check_lengths()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, object]) -> "SamplingParams":
        """For settings that come as data, from a file or a request."""
        known_names("sampling setting", keywords, attrs.fields_dict(cls), RequestError)
        return cls(**keywords)  # type: ignore[arg-type]  # each value is checked on construction

    def replace(self, **changes: Unpack[SamplingKeywords]) -> "SamplingParams":
        """A copy with some settings changed."""
        return self.from_keywords({**attrs.asdict(self, recurse=False), **changes})

    def clone(self) -> "SamplingParams":
        return self.replace()

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    def snapshot(self) -> "SamplingParams":
        """A request's own copy, since the caller may go on setting fields while it runs."""
        own = copy.copy(self)
        own._check_lengths()
        return own

    def _check_lengths(self) -> None:
        # Not on assignment: the two may be set in either order.
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(
                f"min_tokens ({self.min_tokens}) must not exceed max_tokens ({self.max_tokens})."
            )


_OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs", "thinking_token_budget")
_WHOLE_RANGES = (
    ("n", 1, MAX_CHOICES),
    ("top_k", -1, None),
    ("seed", -(1 << 63), (1 << 64) - 1),
    ("max_tokens", 1, None),
    ("min_tokens", 0, None),
    ("logprobs", 0, MAX_LOGPROBS),
    ("prompt_logprobs", 0, MAX_LOGPROBS),
    ("thinking_token_budget", 0, None),
)
_REAL_RANGES = (
    ("temperature", 0, 1e6),
    ("top_p", 0, 1),
    ("min_p", 0, 1),
    ("presence_penalty", -2, 2),
    ("frequency_penalty", -2, 2),
    ("repetition_penalty", 1e-6, 1e6),
)


def _strings(name: str, value: object) -> tuple[str, ...]:
    listed = () if value is None else (value,) if isinstance(value, str) else value
    if isinstance(listed, Sequence) and all(isinstance(text, str) and text for text in listed):
        return tuple(listed)
    raise RequestError(f"{name} must be a non-empty string or a list of them, not {brief(value)}.")


def _structure(name: str, value: object) -> StructuredOutputsParams | None:
    if isinstance(value, Mapping):
        return StructuredOutputsParams.from_keywords(value)
    if isinstance(value, StructuredOutputsParams | None):
        return value
    raise RequestError(f"{name} must be a StructuredOutputsParams, not {brief(value)}.")


def _token_ids(name: str, ids: object) -> tuple[int, ...]:
    if ids is None:
        return ()
    if not isinstance(ids, Iterable) or isinstance(ids, str):
        raise RequestError(f"{name} must be a list of token ids, not {brief(ids)}.")
    return tuple(whole_number(f"Each of {name}", token, 0, None, RequestError) for token in ids)


def _allowed_ids(name: str, value: object) -> tuple[int, ...] | None:
    ids = None if value is None else _token_ids(name, value)
    if ids == ():
        raise RequestError(f"{name} is empty. Leave it out to allow every token.")
    return ids


def _output_kind(name: str, value: object) -> RequestOutputKind:
    if not isinstance(value, RequestOutputKind):
        raise RequestError(f"{name} must be a RequestOutputKind, not {brief(value)}.")
    return value


def _biases(name: str, biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        raise RequestError(f"{name} must map token ids to numbers, not {brief(biases)}.")
    ids = _token_ids("logit_bias's keys", biases)
    values = (
        real_number("A logit_bias", bias, -100, 100, RequestError) for bias in biases.values()
    )
    return dict(zip(ids, values, strict=True))


_CHECKS: Mapping[str, Callable[[str, object], object]] = {
    **{n: partial(whole_number, low=a, high=b, error=RequestError) for n, a, b in _WHOLE_RANGES},
    **{n: partial(real_number, low=a, high=b, error=RequestError) for n, a, b in _REAL_RANGES},
    **{
        field.name: partial(switch, error=RequestError)
        for field in attrs.fields(SamplingParams)
        if field.type is bool
    },
    "stop": _strings,
    "bad_words": _strings,
    "stop_token_ids": _token_ids,
    "allowed_token_ids": _allowed_ids,
    "logit_bias": _biases,
    "structured_outputs": _structure,
    "output_kind": _output_kind,
}
