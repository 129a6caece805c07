"""How often a draft model is right, learnt from the tokens that the target goes on to choose."""

_LEVELS = 10
_FIRST_MEAN = 0.6
# What is assumed counts as this many tokens.
_ASSUMED = 4
# How much of its record it keeps at each new token.
_MEMORY = 0.99


class _Share:
    def __init__(self, assumed: float) -> None:
        self.value, self._count = assumed, float(_ASSUMED)

    def note(self, right: bool) -> None:
        self._count = self._count * _MEMORY + 1
        self.value += (right - self.value) / self._count


class Acceptance:
    """A token's confidence is the probability that the draft itself gives it."""

    def __init__(self) -> None:
        self._mean = _Share(_FIRST_MEAN)
        self._levels = [_Share((level + 1) / (_LEVELS + 1)) for level in range(_LEVELS)]

    @property
    def mean(self) -> float:
        """The chance of a token that has yet to be drafted."""
        return self._mean.value

    def chance(self, confidence: float) -> float:
        return self._level(confidence).value

    def note(self, confidence: float, right: bool) -> None:
        self._mean.note(right)
        self._level(confidence).note(right)

    def _level(self, confidence: float) -> _Share:
        return self._levels[min(int(confidence * _LEVELS), _LEVELS - 1)]
