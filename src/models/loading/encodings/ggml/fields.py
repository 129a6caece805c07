"""Taking apart ggml's blocks. Every array here has a row for each block."""

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Decoded(NamedTuple):
    """The codes, and the tensors of `Groups`."""

    codes: Array
    scales: Array | None = None
    minimums: Array | None = None
    subscales: Array | None = None
    subminimums: Array | None = None


def split(blocks: Array, *sizes: int) -> list[Array]:
    """A block's fields, by their sizes in bytes. Copies, as numpy is slow on short strided runs."""
    ends = itertools.accumulate(sizes)
    return [
        blocks[:, end - size : end].view(f"V{size}").copy().view(np.uint8)
        for size, end in zip(sizes, ends, strict=True)
    ]


def half(field: Array) -> Array:
    return field.view("<f2")


def unpack(field: Array, bits: int, run: int = 1) -> Array:
    """A byte for each number. A run of bytes has `run` numbers in its lowest bits, and so on up."""
    if (bits, run) == (1, 1):
        return np.unpackbits(field.reshape(-1), bitorder="little").reshape(-1, 8 * field.shape[1])
    runs = np.empty((field.size // run, 8 // bits), f"V{run}")
    for place in range(8 // bits):
        numbers = (field >> place * bits) & (1 << bits) - 1
        runs[:, place] = numbers.reshape(-1).view(runs.dtype)
    return runs.view(np.uint8).reshape(-1, field.shape[1] * 8 // bits)
