"""Prompt lookup: guessing the next tokens from an earlier place where the text ran the same way."""

import json
from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress

import attrs

from ..checks import brief, known_names, one_of, whole_number
from ..errors import HexinferError

_NOWHERE = -1
_CANDIDATES = 16
# A match of m tokens goes on with a chance of about m / (m + _DOUBT).
_DOUBT = 2
# How much of its record a lookup keeps at each new guess.
_MEMORY = 0.9


@attrs.frozen(kw_only=True)
class SpeculativeConfig:
    """vLLM's `speculative_config`, for its `ngram` method."""

    num_speculative_tokens: int = 8
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 16


def read_speculative_config(name: str, value: object) -> SpeculativeConfig:
    """From a mapping, its JSON, or the word `ngram`."""
    if isinstance(value, SpeculativeConfig):
        value = attrs.asdict(value)
    elif isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = {} if value.lower() == "ngram" else json.loads(value)
    if not isinstance(value, Mapping):
        raise HexinferError(
            f'{name} is ngram, or an object such as {{"method": "ngram", '
            f'"num_speculative_tokens": 8}}, not {brief(value)}.'
        )
    given = {key: each for key, each in value.items() if each is not None}
    one_of(f"The method of {name}", str(given.pop("method", "ngram")), ("ngram",))
    known_names(f"{name} field", given, attrs.fields_dict(SpeculativeConfig))
    counts = {key: whole_number(key, each, 1, 64) for key, each in given.items()}
    config = SpeculativeConfig(**counts)
    low, high = config.prompt_lookup_min, config.prompt_lookup_max
    if low <= high:
        return config
    if "prompt_lookup_min" not in counts:
        return attrs.evolve(config, prompt_lookup_min=high)
    if "prompt_lookup_max" not in counts:
        return attrs.evolve(config, prompt_lookup_max=low)
    raise HexinferError(f"prompt_lookup_min is {low}, above prompt_lookup_max. Lower it to {high}.")


def worthwhile_chance(sequences: int, free_rows: int) -> float:
    """The least chance of being right at which a guess pays for its row of the step.

    Reading the weights costs a step as much as `free_rows` rows of arithmetic do.
    """
    return max(0.3, sequences / (sequences + free_rows))


class PromptLookup:
    """Follows a list of tokens as it grows, at a constant cost for each.

    It guesses all the time and keeps its own score, so that wrong guesses are mostly never run.
    """

    def __init__(self, tokens: Sequence[int], config: SpeculativeConfig) -> None:
        self._tokens, self._config = tokens, config
        # As in LZ77: where each short run last ended, and from there the time before.
        self._latest: dict[tuple[int, ...], int] = {}
        self._earlier = array("i", [_NOWHERE]) * config.prompt_lookup_min
        self._seen = len(tokens)
        self._source = _NOWHERE
        self._matched = 0
        self._right = self._expected = 1.0

    def draft(self, most: int, least_chance: float) -> list[int]:
        """The next tokens, for as long as all of them are likely enough to be right."""
        self._follow()
        if self._source == _NOWHERE:
            return []
        tokens, source = self._tokens, self._source
        chance, trust = 1.0, min(1.0, self._right / self._expected)
        draft: list[int] = []
        for ahead in range(min(most, self._config.num_speculative_tokens)):
            chance *= trust * _chance(self._matched + ahead)
            if chance < least_chance:
                break
            # A text that repeats itself runs on into its own draft.
            at = source + ahead
            draft.append(tokens[at] if at < len(tokens) else draft[at - len(tokens)])
        return draft

    def _follow(self) -> None:
        tokens = self._tokens
        while self._seen < len(tokens) and self._source != _NOWHERE:
            right = tokens[self._seen] == tokens[self._source]
            self._right = self._right * _MEMORY + right
            self._expected = self._expected * _MEMORY + _chance(self._matched)
            self._source = self._source + 1 if right else _NOWHERE
            self._matched += 1
            self._seen += 1
        self._seen = len(tokens)
        run = self._config.prompt_lookup_min
        for end in range(len(self._earlier), len(tokens) + 1):
            key = tuple(tokens[end - run : end])
            self._earlier.append(self._latest.get(key, _NOWHERE))
            self._latest[key] = end
        if self._source == _NOWHERE and len(tokens) >= run:
            self._search()

    def _search(self) -> None:
        tokens, end = self._tokens, len(self._tokens)
        self._matched, candidate = 0, end
        for _ in range(_CANDIDATES):
            candidate = self._earlier[candidate]
            if candidate == _NOWHERE:
                return
            matched = self._config.prompt_lookup_min
            longest = min(self._config.prompt_lookup_max, candidate)
            while matched < longest and tokens[candidate - matched - 1] == tokens[-matched - 1]:
                matched += 1
            if matched > self._matched:
                self._source, self._matched = candidate, matched


def _chance(matched: int) -> float:
    return matched / (matched + _DOUBT)
