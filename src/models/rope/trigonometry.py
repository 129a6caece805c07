"""Sine and cosine from IEEE sums and products, which round the same on every processor."""

import math

import numpy as np
from numpy.typing import NDArray

_Doubles = NDArray[np.float64]
# Half a turn in two parts. The first has so few bits that its multiples are exact.
_PI_HIGH = 3.1415926218032837
_PI_LOW = 3.178650954705639e-08
_TERMS = 9


def cosine_and_sine(angles: _Doubles) -> tuple[_Doubles, _Doubles]:
    half_turns = np.rint(angles / math.pi)
    rest = angles - half_turns * _PI_HIGH - half_turns * _PI_LOW
    sign = 1.0 - 2.0 * (half_turns.astype(np.int64) & 1)
    square = rest * rest
    return sign * _series(square, 0), sign * rest * _series(square, 1)


def _series(square: _Doubles, first_power: int) -> _Doubles:
    total = np.zeros_like(square)
    for term in reversed(range(_TERMS)):
        total *= square
        total += (-1) ** term / math.factorial(2 * term + first_power)
    return total
