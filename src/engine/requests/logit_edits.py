"""A sequence's penalties, biases and bans, kept up to date one token at a time."""

import copy
import math
from array import array
from collections.abc import Collection, Iterable, Mapping

from ...domain.requests.sampling import SamplingParams


class LogitEdits:
    """Three parallel arrays in the form that the sampling op takes."""

    def __init__(
        self, params: SamplingParams, prompt: Iterable[int], ends: Collection[int]
    ) -> None:
        self._params = params
        self.tokens = array("i", set(prompt) if params.repetition_penalty != 1 else ())
        self.penalties = array("f", [params.repetition_penalty]) * len(self.tokens)
        self.biases = array("f", [0]) * len(self.tokens)
        self._shared_places = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        self._places: dict[int, int] = {}
        self._counts: dict[int, int] = {}
        self._penalised = params.has_penalties
        self._model_biases: Mapping[int, float] = {}
        self.bans = ends if params.min_tokens else ()
        """The end tokens, until `allow_eos`."""
        for token in (*(params.logit_bias or ()), *self.bans):
            self._update(token)
        self._shared_places |= self._places
        self._places = {}

    def copy(self) -> "LogitEdits":
        own = copy.copy(self)
        own.tokens, own.penalties, own.biases = self.tokens[:], self.penalties[:], self.biases[:]
        own._places, own._counts = self._places.copy(), self._counts.copy()
        return own

    def count(self, token: int) -> None:
        """Notes a token of the answer."""
        if not self._penalised:
            return
        params = self._params
        if token in self._places or token in self._shared_places:
            self._counts[token] = self._counts.get(token, 0) + 1
            self.penalties[self._update(token)] = params.repetition_penalty
        else:  # so it has no bias or ban
            self._places[token], self._counts[token] = len(self.tokens), 1
            self.tokens.append(token)
            self.penalties.append(params.repetition_penalty)
            self.biases.append(0.0 - (params.frequency_penalty + params.presence_penalty))

    def set_model_biases(self, biases: Mapping[int, float]) -> None:
        """Replaces the last ones, which must have had the same tokens."""
        self._model_biases = biases
        for token in biases:
            self._update(token)

    def allow_eos(self) -> None:
        banned, self.bans = self.bans, ()
        for token in banned:
            self._update(token)

    def _update(self, token: int) -> int:
        place = self._shared_places.get(token)
        if place is None:
            place = self._places.setdefault(token, len(self.tokens))
        if place == len(self.tokens):
            self.tokens.append(token)
            self.penalties.append(1)
            self.biases.append(0)
        params, count = self._params, self._counts.get(token, 0)
        bias = (params.logit_bias or {}).get(token, 0.0) + self._model_biases.get(token, 0.0)
        bias -= count * params.frequency_penalty + (count > 0) * params.presence_penalty
        self.biases[place] = -math.inf if token in self.bans else bias
        return place
