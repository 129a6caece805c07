"""The work of a prefill step, as numbered pieces: ROWS rows of one KV head of one sequence.

A few rows on a long context are split by their keys too, and a piece is then one run of those.
"""

from collections import namedtuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...shared.triton.kernels.attention import cached_keys, extends
from ...shared.triton.kernels.softmax import oldest_key, ranges, row_offsets
from ...shared.triton.kernels.split_kv import run_keys, shortest_run
from .tiles import copy_layout

ROWS = gl.constexpr(128)
HALF = gl.constexpr(ROWS.value // 2)
# `ends` is a running sum over the sequences: of their pieces for one KV head, and in its low bits
# of the slots that those leave their results in.
_Step = namedtuple("_Step", "batch sequences tokens columns run_size ends")
_SLOT_BITS = gl.constexpr(8)
# `taken` counts a program's earlier pieces, and `before` those of earlier sequences for one KV
# head. It has the keys from `first` to `end`. `slot` is that of its tile's first run.
_Piece = namedtuple(
    "_Piece", "taken sequence before head start count length first_row first end slot run runs"
)


@gluon.constexpr_function
def tile_keys(size):
    """Heads of 256 take fewer, to fit the registers."""
    return 128 if size <= 128 else 64


@gluon.jit
def _runs(count, length, run_size, H: gl.constexpr):
    runs = count * 0 + 1
    if H.split_rows > 0:
        share = gl.maximum(cached_keys(count, length, H) // run_size, 1)
        runs = gl.where(extends(count, length, H), share, 1)
    return runs


@gluon.jit
def new_step(batch, sequences, tokens, columns, pieces, SEQUENCES: gl.constexpr, H: gl.constexpr):
    each = gl.arange(0, SEQUENCES, gl.BlockedLayout([SEQUENCES // 128], [32], [4], [0]))
    _, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    tiles = gl.where(counts > 1, gl.cdiv(counts * H.group, ROWS), 0)
    split = gl.where(extends(counts, lengths, H), tiles, 0)
    run_size = shortest_run(split, cached_keys(counts, lengths, H), pieces)
    shares = tiles * _runs(counts, lengths, run_size, H)
    ends = tl.cumsum((shares << _SLOT_BITS) + gl.where(shares > tiles, shares, 0), 0)
    ends = gl.allocate_shared_memory(
        gl.int32, [SEQUENCES], gl.SwizzledSharedLayout(1, 1, 1, [0]), ends
    )
    return _Step(batch, sequences, tokens, columns, run_size, ends)


@gluon.jit
def _find(step, index, taken, H: gl.constexpr):
    """Past the last piece, the sequence is at least `step.sequences`."""
    # Each warp holds them all, and so waits for no other.
    ends = step.ends.load(gl.BlockedLayout([step.ends.shape[0] // 32], [32], [4], [0]))
    passed = ends >> _SLOT_BITS <= index // H.kv_heads
    sequence, earlier = gl.sum(passed.to(gl.int32), 0), gl.max(gl.where(passed, ends, 0), 0)
    before, slots = earlier >> _SLOT_BITS, earlier & (1 << _SLOT_BITS) - 1
    start, count, length = ranges(
        step.batch, sequence, step.sequences, step.tokens, step.columns, H
    )
    tiles, runs = gl.cdiv(count * H.group, ROWS), gl.to_tensor(1)
    if extends(count, length, H):
        runs = _runs(count, length, step.run_size, H)
    item, run = index // H.kv_heads - before, gl.to_tensor(0)
    if runs > 1:
        item, run = item % tiles, item // tiles
    # A sequence's latest rows see the most keys, so they go first.
    first_row = (tiles - 1 - item) * ROWS
    first = oldest_key(length - count + first_row // H.group, H)
    end = last_position(count, length, first_row, H) + 1
    if runs > 1:
        first, end = run_keys(first, end, run, runs, tile_keys(H.size))
    return _Piece(
        taken, sequence, before, index % H.kv_heads, start, count, length, first_row,
        first, end, slots + item * runs, run, runs,
    )  # fmt: skip


@gluon.jit
def last_position(count, length, first_row, H: gl.constexpr):
    return gl.minimum(length - count + (first_row + ROWS - 1) // H.group, length - 1)


@gluon.jit
def first_piece(step, H: gl.constexpr):
    return _find(step, gl.program_id(0), gl.to_tensor(0), H)


@gluon.jit
def next_piece(step, piece, ticket, H: gl.constexpr):
    return _find(step, gl.num_programs(0) + ticket, piece.taken + 1, H)


@gluon.jit
def row_places(matrix, piece, PART: gl.constexpr, H: gl.constexpr):
    """Of one half of its queries or results, and which of them exist."""
    LAYOUT: gl.constexpr = copy_layout(HALF, H.size)
    rows = piece.first_row + PART * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    firsts = matrix.data + row_offsets(matrix, piece.start, rows, piece.head, H)
    dims = gl.arange(0, H.size, gl.SliceLayout(0, LAYOUT))
    return firsts[:, None] + dims[None, :], (rows < piece.count * H.group)[:, None]
