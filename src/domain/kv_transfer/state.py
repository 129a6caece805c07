"""How recurrent state follows a prompt's KV: from each rank to the same rank, op by op."""

import math
from collections.abc import Iterator, Sequence

from ..cache.groups import SlotLayout
from .plan import MESSAGE_BYTES, Runs

_FLOAT = 4


def state_messages(layout: SlotLayout, floats: int, blocks: Sequence[int]) -> Iterator[Runs]:
    """Where each message lies in a pool of blocks of so many floats. A cell is a float.

    A message is whole pieces of one op, in order and unpadded, so the sides' blocks may differ.
    """
    for spec, places in zip(layout.specs, layout.places, strict=True):
        size = spec.piece_size
        cells = math.gcd(size, floats, *(offset for _, offset in places))
        starts = [(blocks[entry] * floats + offset) // cells for entry, offset in places]
        step = max(1, MESSAGE_BYTES // (size * _FLOAT))
        for first in range(0, spec.pieces, step):
            pieces = starts[first : first + step]
            yield Runs(cells, [start + row for start in pieces for row in range(size // cells)])
