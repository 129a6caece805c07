"""[1, K] x [N, K] transposed: a product that does little but read its weights.

It needs neither tensor cores nor shared memory, so many small programs fit on a processor, and the
next kernel's fit beside them. Weights go straight to registers, a turn ahead of their use, and the
first turn's are read while the inputs are awaited. Its int8 sums take NVIDIA's `dp4a`.

Every program reads the whole of `x`, so it can norm floats too, which saves a launch.
"""

import triton
import triton.language as tl

from .epilogue import read_layer, read_row, write_pairs, write_tile
from .experts import expert_of
from .numbers import inverse_rms
from .pdl import await_inputs, let_next_start
from .rows import row_at

_WORDS = tl.constexpr(tl.pointer_type(tl.int32))
# Fewer weights are read in about the time that the next kernel takes to launch.
_FEW_BYTES = tl.constexpr(16 << 20)
# The experts that `combined_gemv` reads before their turn.
_AHEAD = tl.constexpr(2)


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
def read_turn(at, k, left, WHOLE: tl.constexpr, POLICY: tl.constexpr):
    if WHOLE:
        found = tl.load(at + k, eviction_policy=POLICY)
    else:
        found = tl.load(at + k, k < left, 0, eviction_policy=POLICY)
    return found


@triton.jit
def _first_turn(norm, weights, n, K: tl.constexpr, DEPTH: tl.constexpr):
    """Starts on rows `n` of the weights. It needs no input."""
    PACKED: tl.constexpr = 4 if weights.dtype.element_ty.is_int8() else 1
    weights_at = weights.to(_WORDS) if PACKED > 1 else weights
    WORDS: tl.constexpr = K // PACKED
    TURN: tl.constexpr = DEPTH // PACKED
    HELD: tl.constexpr = 128 // weights_at.dtype.element_ty.primitive_bitwidth
    WHOLE: tl.constexpr = WORDS % TURN == 0
    # In this order of axes, each thread gets 16 bytes of every output's row.
    k = tl.arange(0, TURN // HELD)[:, None, None] * HELD + tl.arange(0, HELD)[None, None, :]
    weights_at += n.to(tl.int64)[None, :, None] * WORDS
    w = read_turn(weights_at, k, WORDS, WHOLE, "evict_first")
    return weights_at, k, w, 1.0 if norm is None else read_turn(norm.data, k, WORDS, WHOLE, "")


@triton.jit
def _row_sums(x, norm, first_turn, K: tl.constexpr, DEPTH: tl.constexpr):
    """[1, outputs]"""
    weights_at, k, w, gains = first_turn
    PACKED: tl.constexpr = 4 if w.dtype == tl.int32 else 1
    WORDS: tl.constexpr = K // PACKED
    TURN: tl.constexpr = DEPTH // PACKED
    WHOLE: tl.constexpr = WORDS % TURN == 0
    x_at = x.to(_WORDS) if PACKED > 1 else x
    a, squares = read_turn(x_at, k, WORDS, WHOLE, ""), tl.zeros(k.shape, tl.float32)
    sums = tl.zeros([w.shape[0], w.shape[1]], tl.int32 if PACKED > 1 else tl.float32)
    for done in range(TURN, WORDS, TURN):
        next_w = read_turn(weights_at + done, k, WORDS - done, WHOLE, "evict_first")
        next_a = read_turn(x_at + done, k, WORDS - done, WHOLE, "")
        if norm is not None:
            next_gains = read_turn(norm.data + done, k, WORDS - done, WHOLE, "")
            sums += _products(a * gains, w)
            squares += a.to(tl.float32) * a
            gains = next_gains
        else:
            sums += _products(a, w)
        a, w = next_a, next_w
    if norm is not None:
        factor = inverse_rms(tl.sum(squares + a.to(tl.float32) * a), K, norm.eps)
        result = tl.sum(sums + _products(a * gains, w), 0) * factor
    else:
        result = tl.sum(sums + _products(a, w), 0)
    return result[None, :]


@triton.jit
def gemv(
    x, norm, scales, zeros, weights, weight_scales, weight_sums, bias, gate, residual, out,
    N: tl.constexpr, K: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    BYTES: tl.constexpr = weights.dtype.element_ty.primitive_bitwidth // 8 * N * K
    let_next_start(PDL and BYTES < _FEW_BYTES)
    first, rows = tl.program_id(0) * OUTPUTS, tl.arange(0, 1)
    n = tl.minimum(first + tl.arange(0, OUTPUTS), N - 1)
    layer = read_layer(weight_scales, weight_sums, bias, n)
    first_turn = _first_turn(norm, weights, n, K, DEPTH)
    await_inputs(PDL)
    row = read_row(scales, zeros, residual, first, OUTPUTS, N, PAIRS)
    sums = _row_sums(x.data, norm, first_turn, K, DEPTH)
    write_tile(sums, 1, rows, first, scales, zeros, layer, gate, residual, out, N, PAIRS, GELU, row)


@triton.jit
def pair_gemv(
    x, norm, scales, weights, weight_scales, bias, gate, out, experts,
    SHARED: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PAIRS: tl.constexpr,
    GATE: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, ROUTED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The experts' `grouped_matmul`, for pairs so few that each may read its own expert."""
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    pair, first = tl.program_id(0) // across, tl.program_id(0) % across * OUTPUTS
    expert = expert_of(pair, experts, ROUTED, PDL)
    n = expert.to(tl.int64) * N + tl.minimum(first + tl.arange(0, OUTPUTS), N - 1)
    first_turn = _first_turn(norm, weights, n, K, DEPTH)
    await_inputs(PDL and ROUTED)
    y = _row_sums(row_at(x, pair // SHARED), norm, first_turn, K, DEPTH).to(tl.float32)
    if scales is not None:
        y *= tl.load(scales + pair // SHARED) * tl.load(weight_scales + n)[None, :]
    pairs = pair + tl.arange(0, 1)
    write_pairs(y, pairs, pairs >= 0, expert, first, bias, gate, out, N, PAIRS, GATE)


@triton.jit
def combined_gemv(
    x, weights, experts, shares, out, R: tl.constexpr,
    OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The experts' last layer and `combine`: a turn is one expert's whole rows of float weights."""
    across: tl.constexpr = (R.width + OUTPUTS - 1) // OUTPUTS
    HELD: tl.constexpr = 128 // weights.dtype.element_ty.primitive_bitwidth
    WHOLE: tl.constexpr = R.inner == DEPTH
    token, first = tl.program_id(0) // across, tl.program_id(0) % across * OUTPUTS
    n = first + tl.arange(0, OUTPUTS)
    k = tl.arange(0, DEPTH // HELD)[:, None, None] * HELD + tl.arange(0, HELD)[None, None, :]
    weights += tl.minimum(n, R.width - 1)[None, :, None] * R.inner
    pair, starts, w = token * R.chosen, tl.tuple([]), tl.tuple([])
    for choice in tl.static_range(tl.constexpr(R.chosen)):
        starts += (expert_of(pair + choice, experts, True, PDL).to(tl.int64) * R.width * R.inner,)
    for choice in tl.static_range(min(_AHEAD, R.chosen)):
        w += (read_turn(weights + starts[choice], k, R.inner, WHOLE, "evict_first"),)
    await_inputs(PDL)
    at, sums = row_at(out, token) + n, tl.zeros([DEPTH // HELD, OUTPUTS], tl.float32)
    before = tl.load(at, n < R.width, 0.0).to(tl.float32)
    for choice in tl.static_range(tl.constexpr(R.chosen)):
        a = read_turn(row_at(x, pair + choice), k, R.inner, WHOLE, "")
        if choice + _AHEAD < R.chosen:
            w += (read_turn(weights + starts[choice + _AHEAD], k, R.inner, WHOLE, "evict_first"),)
        sums += _products(a, w[choice]) * tl.load(shares + pair + choice)
    tl.store(at, before + tl.sum(sums, 0), n < R.width)
