"""[few, K] x [N, K] transposed, in 16 bits: `gemv`'s way of reading weights, on the tensor cores.

Each warp sums its own slice of K, so a layer with few outputs still keeps every processor reading.
Weights are read a turn ahead of their use, and the first turn's while the inputs are awaited.
"""

import triton
import triton.language as tl

from .epilogue import read_layer, write_tile
from .gemv import read_turn
from .pdl import await_inputs
from .rows import row_at


@triton.jit(do_not_specialize=["count"])
def skinny_matmul(
    count, x, scales, zeros, weights, weight_scales, weight_sums, bias, gate, residual, out,
    N: tl.constexpr, K: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, SLICES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    SLICE: tl.constexpr = DEPTH // SLICES
    WHOLE: tl.constexpr = K % DEPTH == 0
    first, rows = tl.program_id(0) * OUTPUTS, tl.arange(0, ROWS)
    n = tl.minimum(first + tl.arange(0, OUTPUTS), N - 1)
    k = tl.arange(0, SLICES)[:, None, None] * SLICE + tl.arange(0, SLICE)[None, None, :]
    weights_at = weights + n.to(tl.int64)[None, :, None] * K
    x_at = row_at(x, tl.minimum(rows, count - 1))[None, :, None]
    layer = read_layer(weight_scales, weight_sums, bias, n)
    w = read_turn(weights_at, k, K, WHOLE, "evict_first")
    await_inputs(PDL)

    a = read_turn(x_at, k, K, WHOLE, "")
    sums = tl.zeros([SLICES, OUTPUTS, ROWS], tl.float32)
    for done in range(DEPTH, K, DEPTH):
        next_w = read_turn(weights_at + done, k, K - done, WHOLE, "evict_first")
        next_a = read_turn(x_at + done, k, K - done, WHOLE, "")
        sums = tl.dot(w, tl.permute(a, (0, 2, 1)), sums)
        a, w = next_a, next_w
    sums = tl.dot(w, tl.permute(a, (0, 2, 1)), sums)
    y = tl.trans(tl.sum(sums, 0))
    write_tile(y, count, rows, first, scales, zeros, layer, gate, residual, out, N, PAIRS, GELU)
