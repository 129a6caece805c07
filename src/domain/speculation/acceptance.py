"""How often a draft model is right, learnt from the tokens that the target goes on to choose."""

_LEVELS = 10
_FIRST_MEAN = 0.6
# What is assumed counts as this many tokens.
_ASSUMED = 4
# How much of its record it keeps at each new token.
_MEMORY = 0.99


class _Record:
    def __init__(self) -> None:
        self._right = self._count = 0.0

    def note(self, right: bool) -> None:
        self._right = self._right * _MEMORY + right
        self._count = self._count * _MEMORY + 1

    def share(self, assumed: float) -> float:
        return (self._right + _ASSUMED * assumed) / (self._count + _ASSUMED)


class Acceptance:
    """A token's confidence is the probability that the draft itself gives it."""

    def __init__(self) -> None:
        self._all = _Record()
        self._levels = [_Record() for _ in range(_LEVELS)]

    @property
    def mean(self) -> float:
        """The chance of a token that has yet to be drafted."""
        return self._all.share(_FIRST_MEAN)

    def chance(self, confidence: float) -> float:
        # A draft that keeps failing is doubted at every level, without having to fail at each.
        level, trust = _level(confidence), min(1.0, self.mean / _FIRST_MEAN) ** 2
        return self._levels[level].share(trust * (level + 1) / (_LEVELS + 1))

    def note(self, confidence: float, right: bool) -> None:
        self._all.note(right)
        self._levels[_level(confidence)].note(right)


def _level(confidence: float) -> int:
    return min(int(confidence * _LEVELS), _LEVELS - 1)
