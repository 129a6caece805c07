"""[rows, K] x [N, K] transposed, in int8 or floats, with all that follows it fused in.

A program computes ROWS x OUTPUTS. With few rows the weights' bytes set the pace, so tiles are
narrow and deep, and there are enough to fill the device. With many, programs go in bands of eight
row tiles, which share the weights in the L2 cache.
"""

import triton
import triton.language as tl

from .epilogue import read_layer, write_tile
from .pdl import await_inputs
from .rows import row_at

_BAND = tl.constexpr(8)


@triton.jit
def tile_of(tile, count, N: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr):
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    band, inside = tile // (_BAND * across), tile % (_BAND * across)
    height = tl.minimum(tl.cdiv(count, ROWS) - band * _BAND, _BAND)
    return (band * _BAND + inside % height) * ROWS, inside // height * OUTPUTS


@triton.jit(do_not_specialize=["count"])
def matmul(
    count, x, scales, zeros, weights, weight_scales, weight_sums, bias, gate, residual, out,
    N: tl.constexpr, K: tl.constexpr, OPERAND: tl.constexpr, PAIRS: tl.constexpr,
    GELU: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first_row, first_output = tile_of(tl.program_id(0), count, N, ROWS, OUTPUTS)
    rows, outputs = first_row + tl.arange(0, ROWS), first_output + tl.arange(0, OUTPUTS)
    # Tiles at the edge read the last row again, which spares the loop its masks.
    m, n, k = tl.minimum(rows, count - 1), tl.minimum(outputs, N - 1), tl.arange(0, DEPTH)
    x_at = row_at(x, m)[:, None] + k[None, :]
    weights_at = weights + n.to(tl.int64)[None, :] * K + k[:, None]
    layer = read_layer(weight_scales, weight_sums, bias, n)
    await_inputs(PDL)

    sums = tl.zeros([ROWS, OUTPUTS], tl.float32 if scales is None else tl.int32)
    for done in range(0, K, DEPTH):
        if K % DEPTH == 0:
            a, w = tl.load(x_at), tl.load(weights_at)
        else:
            a = tl.load(x_at, k[None, :] < K - done, 0)
            w = tl.load(weights_at, k[:, None] < K - done, 0)
        a, w = a.to(OPERAND), w.to(OPERAND)
        if scales is not None and not OPERAND.is_int8():
            sums += tl.dot(a, w).to(tl.int32)  # one tile's sum is below 2^24, so it is exact
        else:
            sums = tl.dot(a, w, sums, input_precision="ieee", out_dtype=sums.dtype)
        x_at += DEPTH
        weights_at += DEPTH
    write_tile(
        sums, count, rows, first_output, scales, zeros, layer, gate, residual, out, N, PAIRS, GELU
    )
