"""The sampling flags of `generate` and `chat`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any

import attrs

from ..domain import HexinferError, SamplingParams
from ..domain.checks import json_mapping
from ..engine import Engine
from .flag import flag, json_flag
from .options import gathering

_FLAGS: Mapping[str, tuple[Any, str]] = {
    "temperature": (float, "0 is greedy. By default the model's suggestion, else 0."),
    "top_p": (float, "Sample from this share of the probability."),
    "top_k": (int, "Sample from this many tokens."),
    "min_p": (float, "Sample from tokens with this share of the likeliest one's probability."),
    "repetition_penalty": (float, "Above 1, discourages the tokens of the prompt and the answer."),
    "presence_penalty": (float, "Above 0, discourages the tokens that the answer has."),
    "frequency_penalty": (float, "The same, for each time that it has them."),
    "min_tokens": (int, "The fewest tokens in an answer."),
    "stop": (list[str], "End at this text. Repeatable."),
    "stop_token_ids": (list[int], "End at this token. Repeatable."),
    "bad_words": (list[str], "Never write this text. Repeatable."),
    "ignore_eos": (bool, "Run on past the model's end tokens."),
    "thinking_token_budget": (int, "End the reasoning after this many tokens."),
}
_ASK_FOR_SAMPLING = {"top_p", "top_k", "min_p"}
_PANEL = "Sampling"

MaxTokens = Annotated[int, flag("The most tokens in an answer.", rich_help_panel=_PANEL)]


def _biases(name: str, text: str) -> dict[object, object]:
    return {int(k) if k.isdecimal() else k: v for k, v in json_mapping(name, text).items()}


def with_sampling_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `sampling: dict` parameter with a flag for each setting."""
    hints: dict[str, Any] = {
        name: Annotated[kind | None, flag(meaning, rich_help_panel=_PANEL)]
        for name, (kind, meaning) in _FLAGS.items()
    }
    meaning = "What to add to each token id's logit, as JSON."
    hints["logit_bias"] = Annotated[Any, json_flag(meaning, _biases, rich_help_panel=_PANEL)]
    flags = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=hint)
        for name, hint in hints.items()
    ]
    return gathering(command, "sampling", flags)


def given_settings(**settings: object) -> dict[str, object]:
    """A bad one is refused before the model loads."""
    given = {name: value for name, value in settings.items() if value not in (None, (), [])}
    SamplingParams.from_keywords(given)
    return given


def sampling_params(engine: Engine, given: Mapping[str, object]) -> SamplingParams:
    try:
        suggested = engine.default_params
    except HexinferError:
        if "temperature" not in given:
            raise
        suggested = SamplingParams()  # the user's own sampling replaces one that hexinfer lacks
    greedy = suggested == SamplingParams() and not given.keys() & _ASK_FOR_SAMPLING
    base = attrs.asdict(suggested) | ({"temperature": 0} if greedy else {})
    return SamplingParams.from_keywords({**base, **given})
