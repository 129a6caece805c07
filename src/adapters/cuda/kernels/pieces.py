"""The work of a prefill step, as numbered pieces: ROWS rows of one KV head of one sequence."""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...shared.triton.kernels.attention import extends
from ...shared.triton.kernels.softmax import oldest_key, ranges

ROWS = gl.constexpr(128)
Step = namedtuple("Step", "batch sequences tokens columns")
# `taken` counts a program's earlier pieces, and `before` the row tiles of earlier sequences.
Piece = namedtuple("Piece", "taken sequence before head start count length first_row end")


@gluon.jit
def _tiles_of(step, sequence, H: gl.constexpr):
    start, count, length = ranges(
        step.batch, sequence, step.sequences, step.tokens, step.columns, H
    )
    taken = (count > 1) & ~extends(count, length, H)
    return gl.where(taken, gl.cdiv(count * H.group, ROWS), 0), start, count, length


@gluon.jit
def _find(step, index, taken, sequence, before, H: gl.constexpr):
    tiles, start, count, length = _tiles_of(step, sequence, H)
    while (sequence < step.sequences) & (before + tiles <= index // H.kv_heads):
        sequence, before = sequence + 1, before + tiles
        tiles, start, count, length = _tiles_of(step, sequence, H)
    # A sequence's latest rows see the most keys, so they go first.
    first_row = (before + tiles - 1 - index // H.kv_heads) * ROWS
    end = gl.minimum(length - count + (first_row + ROWS - 1) // H.group + 1, length)
    return Piece(taken, sequence, before, index % H.kv_heads, start, count, length, first_row, end)


@gluon.jit
def first_key(piece, H: gl.constexpr):
    """The oldest that any of its rows sees."""
    return oldest_key(piece.length - piece.count + piece.first_row // H.group, H)


@gluon.jit
def first_piece(step, H: gl.constexpr):
    zero = gl.to_tensor(0)
    return _find(step, gl.program_id(0), zero, zero, zero, H)


@gluon.jit
def next_piece(step, piece, ticket, H: gl.constexpr):
    """A program's tickets only rise. Past the last piece, the sequence is `step.sequences`."""
    index = gl.num_programs(0) + ticket
    return _find(step, index, piece.taken + 1, piece.sequence, piece.before, H)
