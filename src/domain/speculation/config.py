"""vLLM's `speculative_config`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import PurePath

import attrs

from ..checks import brief, known_names, one_of, switch, whole_number
from ..errors import HexinferError
from ..model.quantization.at_load import METHODS
from ..model.quantization.config import STORED_METHODS

NGRAM, DRAFT_MODEL, MTP, EAGLE3 = "ngram", "draft_model", "mtp", "eagle3"
_OLDER_NAMES = dict.fromkeys(("deepseek_mtp", "glm4_moe_mtp", "qwen3_next_mtp", "qwen3_5_mtp"), MTP)
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
_OF_A_MODEL = ("model", "revision", "quantization")


@attrs.frozen(kw_only=True)
class SpeculativeConfig:
    """Prompt lookup and tokens that a grammar forces are used with every method."""

    method: str = NGRAM
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    """The draft's own. `none` keeps a float draft as it is."""
    max_model_len: int | None = None
    """A sequence that is longer gets no tokens from the draft."""
    num_speculative_tokens: int = 8
    adaptive: bool = True
    """False drafts as many tokens as it can, whether or not they pay."""
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 16


def read_speculative_config(name: str, value: object) -> SpeculativeConfig:
    """From a mapping, its JSON, or the word `ngram` or `mtp`."""
    if isinstance(value, SpeculativeConfig):
        value = attrs.asdict(value)
    elif isinstance(value, str):
        with suppress(ValueError, RecursionError):
            word = value.strip().lower()
            value = {"method": word} if word in (NGRAM, MTP) else json.loads(value)
    if not isinstance(value, Mapping):
        raise HexinferError(
            f'{name} is ngram, mtp, or an object such as {{"model": "NAME"}}, not {brief(value)}.'
        )
    given = {key: each for key, each in value.items() if each is not None}
    if given.pop("draft_tensor_parallel_size", 1) != 1:
        raise HexinferError("A draft runs on the first rank. Leave draft_tensor_parallel_size out.")
    # vLLM takes this method in the model's place too.
    if given.get("model") in (NGRAM, f"[{NGRAM}]") and given.get("method", NGRAM) == NGRAM:
        del given["model"]
    known_names(f"{name} field", given, attrs.fields_dict(SpeculativeConfig))
    method = _method(name, given)
    counts = {key: whole_number(key, given[key], 1, 64) for key in _COUNTS if key in given}
    model, revision, quantization = (_text(key, given.get(key)) for key in _OF_A_MODEL)
    choices = dict.fromkeys(("none", *METHODS, *STORED_METHODS))
    longest = given.get("max_model_len")
    config = SpeculativeConfig(
        method=method,
        model=model,
        revision=revision,
        quantization=quantization and one_of("The draft's quantization", quantization, choices),
        max_model_len=None if longest is None else whole_number("max_model_len", longest, 2),
        adaptive=switch("adaptive", given.get("adaptive", True)),
    )
    return _with_counts(config, counts)


def _method(name: str, given: Mapping[str, object]) -> str:
    spelling = str(given.get("method", DRAFT_MODEL if "model" in given else NGRAM))
    spelling = _OLDER_NAMES.get(spelling, spelling)
    method = one_of(f"The method of {name}", spelling, (NGRAM, DRAFT_MODEL, MTP, EAGLE3))
    if method in (DRAFT_MODEL, EAGLE3):
        if "model" not in given:
            raise HexinferError(f'The method {method} needs a "model": a hub name or a path.')
    elif stray := next((key for key in _OF_A_MODEL if key in given), None):
        raise HexinferError(f'The method {method} loads no other model. Leave "{stray}" out.')
    return method


def _text(key: str, value: object) -> str | None:
    if value is not None and not (isinstance(value, str | PurePath) and str(value).strip()):
        raise HexinferError(f"The draft's {key} must be a string, not {brief(value)}.")
    return None if value is None else str(value)


def _with_counts(config: SpeculativeConfig, counts: Mapping[str, int]) -> SpeculativeConfig:
    most, low, high = (counts.get(key, getattr(config, key)) for key in _COUNTS)
    if "prompt_lookup_min" not in counts:
        low = min(low, high)
    elif "prompt_lookup_max" not in counts:
        high = max(low, high)
    elif low > high:
        raise HexinferError(
            f"prompt_lookup_min is {low}, above prompt_lookup_max. Lower it to {high}."
        )
    return attrs.evolve(
        config, num_speculative_tokens=most, prompt_lookup_min=low, prompt_lookup_max=high
    )
