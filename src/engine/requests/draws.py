"""An answer's random numbers, one for each position."""

import numpy as np
from numpy.typing import NDArray

_AT_ONCE = 128


class Draws(dict[int, float]):
    """Each is a hash in [0, 1), so batching and preemption cannot move it.

    A run of them is hashed at once, which takes about as long as ten would alone.
    """

    def __init__(self, seed: int, choice: int) -> None:
        self._seed, self._choice = seed % (1 << 64), choice

    def __missing__(self, position: int) -> float:
        start = _mix(np.array([self._seed], np.uint64)) + np.uint64(self._choice << 32)
        hashes = _mix(start + np.arange(position, position + _AT_ONCE, dtype=np.uint64))
        draws = (hashes >> 40) / (1 << 24)  # 24 bits survive float32
        self.clear()
        self.update(enumerate(draws.tolist(), position))
        return self[position]


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's step."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
