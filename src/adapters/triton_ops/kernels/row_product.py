"""[1, K] x [N, K] transposed: a product that does little but read its weights.

It needs neither tensor cores nor shared memory, so many small programs fit on a processor, and the
next kernel's fit beside them. Weights go straight to registers, a turn ahead of their use, and the
first turn's are read while the inputs are awaited. Its int8 sums take NVIDIA's `dp4a`.
"""

import triton
import triton.language as tl

from .ending import read_layer, write_tile
from .overlap import await_inputs

_WORDS = tl.constexpr(tl.pointer_type(tl.int32))


@triton.jit
def _products(x, w):
    """Summed along the last axis, which one thread holds. An int32 stands for four int8."""
    if w.dtype == tl.int32:
        each = tl.inline_asm_elementwise(
            "dp4a.s32.s32 $0, $1, $2, 0;", "=r,r,r", [x, w], tl.int32, is_pure=True, pack=1
        )
    else:
        each = x.to(tl.float32) * w.to(tl.float32)
    return tl.sum(each, 2)


@triton.jit
def _read(at, k, left, WHOLE: tl.constexpr, POLICY: tl.constexpr):
    if WHOLE:
        found = tl.load(at + k, eviction_policy=POLICY)
    else:
        found = tl.load(at + k, k < left, 0, eviction_policy=POLICY)
    return found


@triton.jit(do_not_specialize=["count"])
def row_product(
    count, x, scales, zeros, weights, weight_scales, weight_sums, bias, gate, residual, out,
    N: tl.constexpr, K: tl.constexpr, OPERAND: tl.constexpr, PAIRS: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, EARLY: tl.constexpr,
):  # fmt: skip
    """It takes the arguments of `product`, with ROWS of 1."""
    first_output = tl.program_id(0) * OUTPUTS
    n = tl.minimum(first_output + tl.arange(0, OUTPUTS), N - 1)
    PACKED: tl.constexpr = 4 if OPERAND.is_int8() else 1
    if PACKED > 1:
        x_at, weights_at = x.data.to(_WORDS), weights.to(_WORDS)
    else:
        x_at, weights_at = x.data, weights
    WORDS: tl.constexpr = K // PACKED
    TURN: tl.constexpr = DEPTH // PACKED
    HELD: tl.constexpr = 128 // weights_at.dtype.element_ty.primitive_bitwidth
    WHOLE: tl.constexpr = WORDS % TURN == 0
    # In this order of axes, each thread gets 16 bytes of every output's row.
    k = tl.arange(0, TURN // HELD)[:, None, None] * HELD + tl.arange(0, HELD)[None, None, :]
    weights_at += n.to(tl.int64)[None, :, None] * WORDS

    w = _read(weights_at, k, WORDS, WHOLE, "evict_first")
    layer = read_layer(weight_scales, weight_sums, bias, n)
    await_inputs(EARLY)
    a = _read(x_at, k, WORDS, WHOLE, "")
    sums = tl.zeros([TURN // HELD, OUTPUTS], tl.float32 if scales is None else tl.int32)
    for done in range(TURN, WORDS, TURN):
        next_w = _read(weights_at + done, k, WORDS - done, WHOLE, "evict_first")
        next_a = _read(x_at + done, k, WORDS - done, WHOLE, "")
        sums += _products(a, w)
        a, w = next_a, next_w
    whole = tl.sum(sums + _products(a, w), 0)[None, :]
    rows = tl.arange(0, ROWS)
    write_tile(
        whole, count, rows, first_output, scales, zeros, layer, gate, residual, out, N, PAIRS
    )
