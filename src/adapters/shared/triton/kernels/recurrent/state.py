"""Finding a sequence's rows and its states.

A source may be a target too. So the one program that reads a part of a sequence's source writes
that part of all its targets, and has a barrier between the two.

The host writes the batch before the step, so a kernel may read it while it awaits its inputs.
"""

import triton
import triton.language as tl

from ..numbers import clamp_index
from ..softmax import claim

_SEARCHED = tl.constexpr(512)


@triton.jit
def rows_of(batch, sequence, sequences, tokens):
    """The first row, and how many. One that does not fit the step has none."""
    live = sequence < sequences
    start = tl.load(batch.starts + sequence, live, 0)
    count = tl.load(batch.counts + sequence, live, 0)
    return start, tl.where((start >= 0) & (count > 0) & (count <= tokens - start), count, 0)


@triton.jit
def claim_tile(
    batch, index, sequences, tokens, short, ROWS: tl.constexpr, SEQUENCES: tl.constexpr
):  # fmt: skip
    """Sequences of more than `short` rows are cut into tiles, of which this finds one.

    It gives the sequence's first row, the tile's, and the sequence's end: 0 past the last tile.
    """
    _, counts = rows_of(batch, tl.arange(0, SEQUENCES), sequences, tokens)
    sequence, tile, _ = claim(tl.where(counts > short, tl.cdiv(counts, ROWS), 0), index)
    start, count = rows_of(batch, sequence, sequences, tokens)
    return start, start + tile * ROWS, start + count


@triton.jit
def place_of(batch, piece):
    """Its column of the tables, and its offset in the block that this names."""
    place = batch.places.data + piece * batch.places.stride
    column = batch.tables.data + clamp_index(tl.load(place), batch.entries)
    return column, clamp_index(tl.load(place + 1) // 16, batch.offsets) * 16


@triton.jit
def piece_at(batch, place, slot):
    """Where a slot holds a piece, and whether there is such a slot."""
    column, offset = place
    exists = (slot >= 0) & (slot < batch.slots)
    block = clamp_index(tl.load(column + slot * batch.tables.stride, exists, 0), batch.blocks)
    return batch.pool.data + block.to(tl.int64) * batch.pool.stride + offset, exists


@triton.jit
def next_target(batch, row, end):
    """The first row from `row` on that has a target, or else `end`."""
    found = end
    while row < found:
        rows = row + tl.arange(0, _SEARCHED)
        found = tl.min(tl.where(tl.load(batch.targets + rows, rows < end, -1) >= 0, rows, end))
        row += _SEARCHED
    return found
