"""LoRA's two matmuls: `shrink` makes A x, and `expand` adds B times that to the layer's output.

In decode both are far too small to be bound by anything but latency. So the inputs are split among
many programs, whose sums `expand` adds up, and each reads its weights before it awaits its inputs.
A program takes a tile of ROWS, and of those the ones in one slot: each of the tile's distinct slots
has a turn. The norm's weights go into A, and its scale into the sums, so x is read only once.
"""

import triton
import triton.language as tl

from .numbers import gated, inverse_rms
from .pdl import await_inputs
from .rows import row_at

RANKS = tl.constexpr(16)
"""Ranks that are multiplied together."""
_PANEL = tl.constexpr(32)


@triton.jit
def _take_turn(slots, count, tile_turn, SLOTS: tl.constexpr, ROWS: tl.constexpr):
    """A tile's rows, which of them are in this turn's slot, and that slot or -1."""
    turns = tl.minimum(tl.minimum(count, ROWS), SLOTS + 1)
    rows = tile_turn // turns * ROWS + tl.arange(0, ROWS)
    live = rows < count
    each = tl.load(slots + rows, live, -1)
    each = tl.where((each >= 0) & (each < SLOTS), each, -1)
    slot = tl.max(each)
    for _ in range(tile_turn % turns):
        slot = tl.max(tl.where(each < slot, each, -2))
    return rows, live & (each == slot), slot


@triton.jit
def _rank(ranks, slot, layer, LAYERS: tl.constexpr, MOST: tl.constexpr):
    return tl.minimum(tl.load(ranks + slot * LAYERS + layer, slot >= 0, 0), MOST)


@triton.jit
def _read_a(at, norm, k, used, K: tl.constexpr, OPERAND: tl.constexpr):
    a = tl.load(at + k[:, None], used[None, :] & (k < K)[:, None], 0.0)
    if norm is not None:
        a = a.to(tl.float32) * tl.load(norm + k, k < K, 0.0)[:, None]
    return a.to(OPERAND)


@triton.jit(do_not_specialize=["count"])
def shrink(
    count, x, norm, slots, ranks, a, sums, squares,
    K: tl.constexpr, SLOTS: tl.constexpr, LAYERS: tl.constexpr, MOST: tl.constexpr,
    OPERAND: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, DEPTH: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """Writes sums[rows, LAYERS, rank groups, SPLITS, RANKS] and squares[rows, LAYERS, SPLITS]."""
    GROUPS: tl.constexpr = (MOST + RANKS - 1) // RANKS
    SPAN: tl.constexpr = (K + SPLITS * DEPTH - 1) // (SPLITS * DEPTH) * DEPTH
    program = tl.program_id(0)
    split, group = program % SPLITS, program // SPLITS % GROUPS
    layer = program // (SPLITS * GROUPS) % LAYERS
    rows, own, slot = _take_turn(slots, count, program // (SPLITS * GROUPS * LAYERS), SLOTS, ROWS)
    rank = _rank(ranks, slot, layer, LAYERS, MOST)
    if group * RANKS >= rank:
        await_inputs(PDL)
        return

    r, k = group * RANKS + tl.arange(0, RANKS), split * SPAN + tl.arange(0, DEPTH)
    a_at = a + ((slot * LAYERS + layer).to(tl.int64) * MOST + r)[None, :] * K
    weights = _read_a(a_at, norm, k, r < rank, K, OPERAND)
    await_inputs(PDL)
    total, square = tl.zeros([ROWS, RANKS], tl.float32), tl.zeros([ROWS], tl.float32)
    for done in range(0, SPAN, DEPTH):
        at = k + done
        values = tl.load(row_at(x, rows)[:, None] + at[None, :], own[:, None] & (at < K)[None], 0.0)
        later = _read_a(a_at, norm, at + DEPTH, (r < rank) & (done + DEPTH < SPAN), K, OPERAND)
        total = tl.dot(values.to(OPERAND), weights, total, input_precision="ieee")
        if norm is not None:
            square += tl.sum(values.to(tl.float32) * values.to(tl.float32), 1)
        weights = later
    record = rows.to(tl.int64) * LAYERS + layer
    places = ((record * GROUPS + group) * SPLITS + split)[:, None] * RANKS + tl.arange(0, RANKS)
    tl.store(sums + places, total, own[:, None])
    if norm is not None:
        tl.store(squares + record * SPLITS + split, square, own & (group == 0))


@triton.jit
def _read_b(at, group, rank, exist):
    r = group * RANKS + tl.arange(0, RANKS)
    return tl.load(at[None, :] + r[:, None] * _PANEL, (r < rank)[:, None] & exist[None, :], 0.0)


@triton.jit
def _read_shrunk(sums, record, group, own, GROUPS: tl.constexpr, SPLITS: tl.constexpr):
    splits = (record * GROUPS + group)[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
    places = splits[:, :, None] * RANKS + tl.arange(0, RANKS)[None, None, :]
    return tl.sum(tl.load(sums + places, own[:, None, None], 0.0), 1)


@triton.jit
def _term(
    sums, squares, eps, record, own, rank, b_at, first_b, exist,
    K: tl.constexpr, MOST: tl.constexpr, OPERAND: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """One layer's tile of B A norm(x). `first_b` has B's first ranks."""
    GROUPS: tl.constexpr = (MOST + RANKS - 1) // RANKS
    own &= rank > 0
    shrunk, gain = _read_shrunk(sums, record, 0, own, GROUPS, SPLITS), 1.0
    if squares is not None:
        places = record[:, None] * SPLITS + tl.arange(0, SPLITS)[None, :]
        gain = inverse_rms(tl.sum(tl.load(squares + places, own[:, None], 1.0), 1), K, eps)[:, None]
    term = tl.dot((shrunk * gain).to(OPERAND), first_b.to(OPERAND), input_precision="ieee")
    if GROUPS > 1:
        for group in range(1, tl.cdiv(rank, RANKS)):
            more = _read_shrunk(sums, record, group, own, GROUPS, SPLITS) * gain
            b = _read_b(b_at, group, rank, exist)
            term = tl.dot(more.to(OPERAND), b.to(OPERAND), term, input_precision="ieee")
    return term


@triton.jit(do_not_specialize=["count"])
def expand(
    count, sums, squares, eps, slots, ranks, b, spans, base, out,
    K: tl.constexpr, SLOTS: tl.constexpr, LAYERS: tl.constexpr, MOST: tl.constexpr,
    PANELS: tl.constexpr, SPANS: tl.constexpr, ALIGNED: tl.constexpr, INNER: tl.constexpr,
    GELU: tl.constexpr,
    OPERAND: tl.constexpr, ROWS: tl.constexpr, SPLITS: tl.constexpr, OUTPUTS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """With `out` it gates, and else adds to `base`.

    A span is up to OUTPUTS columns of one layer: the layer, its first panel, its first column and
    its width. ALIGNED divides the last two.
    """
    span = spans + tl.program_id(0) % SPANS * 4
    layer, panel = tl.load(span), tl.load(span + 1)
    first, width = tl.load(span + 2) // ALIGNED * ALIGNED, tl.load(span + 3) // ALIGNED * ALIGNED
    rows, own, slot = _take_turn(slots, count, tl.program_id(0) // SPANS, SLOTS, ROWS)
    rank = _rank(ranks, slot, layer, LAYERS, MOST)
    if (slot < -1) if out is not None else (rank <= 0):
        await_inputs(PDL)
        return

    n = tl.arange(0, OUTPUTS)
    exist, record = n < width, rows.to(tl.int64) * LAYERS + layer
    b_at = b + (slot.to(tl.int64) * PANELS + panel + n // _PANEL) * (MOST * _PANEL) + n % _PANEL
    first_b = _read_b(b_at, 0, rank, exist)
    if out is not None:
        up_rank, up_at = _rank(ranks, slot, 1, LAYERS, MOST), b_at + PANELS // 2 * MOST * _PANEL
        up_b = _read_b(up_at, 0, up_rank, exist)
    await_inputs(PDL)

    live, base_at = own[:, None] & exist[None, :], row_at(base, rows)[:, None] + first + n[None, :]
    y = tl.load(base_at, live, 0.0).to(tl.float32)
    if out is not None:
        up = tl.load(base_at + INNER, live, 0.0).to(tl.float32)
        up += _term(
            sums, squares, eps, record + 1, own, up_rank, up_at, up_b, exist, K, MOST, OPERAND,
            SPLITS,
        )  # fmt: skip
    y += _term(
        sums, squares, eps, record, own, rank, b_at, first_b, exist, K, MOST, OPERAND, SPLITS
    )
    if out is not None:
        tl.store(row_at(out, rows)[:, None] + first + n[None, :], gated(y, up, GELU), live)
    else:
        tl.store(base_at, y, live)
