"""Prompt lookup: guessing the next tokens from an earlier place where the text ran the same way."""

from array import array
from collections.abc import Sequence

from .config import SpeculativeConfig

_NOWHERE = -1
_CANDIDATES = 16
# A match of m tokens goes on with a chance of about m / (m + _DOUBT).
_DOUBT = 2
# How much of its record a lookup keeps at each new guess.
_MEMORY = 0.9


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

    def guess(self, drafted: Sequence[int]) -> tuple[int, float] | None:
        """The token that follows the text and then `drafted`, and its chance of being right."""
        self._follow()
        if self._source == _NOWHERE:
            return None
        count = len(drafted)
        # A text that repeats itself runs on into its own draft.
        run = [*self._tokens[self._source : self._source + count + 1], *drafted]
        if run[:count] != list(drafted):
            return None
        return run[count], min(1.0, self._right / self._expected) * _chance(self._matched + count)

    def _follow(self) -> None:
        tokens = self._tokens
        if len(self._earlier) > len(tokens):
            return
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
