"""An answer's random numbers, one for each position."""

import numpy as np

from ...domain.requests.sampling import uniform

_AT_ONCE = 128


class Draws(dict[int, float]):
    """A run of them is hashed at once, which takes about as long as ten would alone."""

    def __init__(self, seed: int, choice: int) -> None:
        self._seed, self._choice = seed, choice

    def __missing__(self, position: int) -> float:
        positions = np.arange(position, position + _AT_ONCE, dtype=np.uint64)
        draws = uniform(self._seed, self._choice, positions)
        self.clear()
        self.update(enumerate(draws.tolist(), position))
        return self[position]
