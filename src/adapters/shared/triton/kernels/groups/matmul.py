"""[rows, K] x a grouped [N, K] transposed, and the same layer as floats.

The weights are the left operand of each `dot`. Tensor cores take that one from registers, where
the weights are decoded, and its wide side is then the outputs and not the few rows. A layer has too
few such tiles to fill the device, so its inputs are split too. The last program of a tile to finish
adds the splits up in a fixed order.
"""

import triton
import triton.language as tl

from ..epilogue import read_layer, write_tile
from ..matmul import tile_of
from ..numbers import clamp_index
from ..pdl import await_inputs
from ..rows import row_at
from .decode import by_quads, factor, read_field, read_weights, shrinkage


@triton.jit
def tile_sums(
    x_rows, live, codes, factors, n, first, end,
    L: tl.constexpr, DEPTH: tl.constexpr, BY_QUADS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """[outputs, rows], over those turns. Idle rows are masked: rereading one would jam the L2."""
    sums = tl.zeros([n.shape[0], x_rows.shape[0]], tl.float32)
    for turn in range(first, end):
        k = turn * DEPTH + tl.arange(0, DEPTH)[:, None]
        exist = live[None, :] if L.inputs % DEPTH == 0 else live[None, :] & (k < L.inputs)
        a = tl.load(x_rows[None, :] + k, exist, 0)
        w = read_weights(codes, factors, n, turn, L, DEPTH, a.dtype, PTX, BY_QUADS)
        sums = tl.dot(w, by_quads(a) if BY_QUADS else a, sums, input_precision="ieee")
    return sums * shrinkage(L, x_rows.dtype.element_ty, PTX)


@triton.jit(do_not_specialize=["count", "splits"])
def group_matmul(
    count, splits, x, codes, factors, bias, gate, residual, out, partials, finished,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, SPLITS: tl.constexpr,
    BY_QUADS: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """`splits` is at most SPLITS."""
    TURNS: tl.constexpr = (L.inputs + DEPTH - 1) // DEPTH
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    first_row, first_output = tile_of(tile, count, N, ROWS, OUTPUTS)
    rows = first_row + tl.arange(0, ROWS)
    live, n = rows < count, tl.minimum(first_output + tl.arange(0, OUTPUTS), N - 1)
    first, end = split * TURNS // splits, (split + 1) * TURNS // splits
    layer = read_layer(None, None, bias, n)
    await_inputs(PDL)

    sums = tile_sums(row_at(x, rows), live, codes, factors, n, first, end, L, DEPTH, BY_QUADS, PTX)
    y = tl.trans(sums)
    if SPLITS > 1 and splits > 1:
        places = tl.arange(0, ROWS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
        at, kept = partials + tile * splits * (ROWS * OUTPUTS) + places, live[:, None]
        tl.store(at + split * (ROWS * OUTPUTS), y, kept)
        tl.debug_barrier()  # every thread has stored before one of them says so
        if tl.atomic_add(finished + tile, 1, sem="acq_rel") < splits - 1:
            return
        tl.store(finished + tile, 0)
        y = tl.zeros([ROWS, OUTPUTS], tl.float32)
        for each in tl.static_range(SPLITS):
            part = at + each * (ROWS * OUTPUTS)
            y += tl.load(part, kept & (each < splits), 0.0, cache_modifier=".cg")
    write_tile(y, count, rows, first_output, None, None, layer, gate, residual, out, N, PAIRS, GELU)


@triton.jit(do_not_specialize=["count"])
def fp8_matmul(
    count, x, scales, codes, factors, bias, gate, residual, out,
    N: tl.constexpr, L: tl.constexpr, BLOCKS: tl.constexpr, PAIRS: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Both sides are e4m3, in the codes' order. Without BLOCKS, an output's scales are all one."""
    K: tl.constexpr = L.groups * 32
    first_row, first_output = tile_of(tl.program_id(0), count, N, ROWS, OUTPUTS)
    rows, k = first_row + tl.arange(0, ROWS), tl.arange(0, DEPTH)
    m, n = tl.minimum(rows, count - 1), tl.minimum(first_output + tl.arange(0, OUTPUTS), N - 1)
    x_at, codes_at = row_at(x, m)[None, :] + k[:, None], codes + n.to(tl.int64)[:, None] * K + k
    live = (rows < count)[None, :]
    layer = read_layer(None, None, bias, n)
    await_inputs(PDL)

    sums = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for turn in range((K + DEPTH - 1) // DEPTH):
        if K % DEPTH == 0:
            a, w = tl.load(x_at, live, 0.0), tl.load(codes_at)
        else:
            a = tl.load(x_at, live & (k[:, None] < K - turn * DEPTH), 0.0)
            w = tl.load(codes_at, k[None, :] < K - turn * DEPTH, 0.0)
        if BLOCKS:
            sums += tl.dot(w, a) * factor(
                read_field(factors, n, turn, L, "scales", DEPTH, 1), L, "scales"
            )
        else:
            sums = tl.dot(w, a, sums)
        x_at += DEPTH
        codes_at += DEPTH
    if not BLOCKS:
        sums *= factor(read_field(factors, n, 0, L, "scales", DEPTH, 1), L, "scales")
    y = tl.trans(sums * tl.load(scales + m)[None, :])
    write_tile(y, count, rows, first_output, None, None, layer, gate, residual, out, N, PAIRS, GELU)


@triton.jit(do_not_specialize=["count", "outputs"])
def dequantize(
    count, codes, factors, outputs, selected, out,
    L: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr, PTX: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The layer's first rows, or the selected ones."""
    await_inputs(PDL)
    TURNS: tl.constexpr = (L.inputs + DEPTH - 1) // DEPTH
    rows, turn = tl.program_id(0) // TURNS * ROWS + tl.arange(0, ROWS), tl.program_id(0) % TURNS
    n = tl.minimum(rows, count - 1)
    if selected is not None:
        n = clamp_index(tl.load(selected + n), outputs)
    weights = read_weights(codes, factors, n, turn, L, DEPTH, tl.float32, PTX)
    k = turn * DEPTH + tl.arange(0, DEPTH)[None, :]
    tl.store(row_at(out, rows)[:, None] + k, weights, (rows < count)[:, None] & (k < L.inputs))
