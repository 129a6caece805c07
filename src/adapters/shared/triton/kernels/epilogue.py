"""What follows a product: scales, zero points, bias, gating and the residual."""

import triton
import triton.language as tl

from .numbers import gated
from .rows import row_at


@triton.jit
def read_layer(scales, sums, bias, n):
    """What each output has besides its weights."""
    return (
        1.0 if scales is None else tl.load(scales + n)[None, :],
        0 if sums is None else tl.load(sums + n)[None, :],
        0.0 if bias is None else tl.load(bias + n)[None, :],
    )


@triton.jit
def gate_pairs(
    y, first_output, N: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    CLAMP: tl.constexpr = None,
):  # fmt: skip
    """The tile, its columns of the result, and which exist. With PAIRS, gate and up alternate."""
    ROWS: tl.constexpr = y.shape[0]
    OUTPUTS: tl.constexpr = y.shape[1]
    if PAIRS:
        gates, ups = tl.split(tl.reshape(y, [ROWS, OUTPUTS // 2, 2]))
        y = gated(gates, ups, GELU, CLAMP)
        outputs = first_output // 2 + tl.arange(0, OUTPUTS // 2)
    else:
        outputs = first_output + tl.arange(0, OUTPUTS)
    return y, outputs[None, :], (outputs < (N // 2 if PAIRS else N))[None, :]


@triton.jit
def write_tile(
    sums, count, rows, first_output, scales, zeros, layer, gate, residual, out,
    N: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr = False,
):  # fmt: skip
    """With PAIRS, gate and up alternate in `sums`. Else `gate` may hold the gate's result."""
    m = tl.minimum(rows, count - 1)
    weight_scales, weight_sums, bias = layer
    if scales is not None:
        sums = (sums - tl.load(zeros + m)[:, None] * weight_sums).to(tl.float32)
        sums *= tl.load(scales + m)[:, None] * weight_scales
    y, columns, exist = gate_pairs(sums + bias, first_output, N, PAIRS, GELU)
    live = (rows < count)[:, None] & exist
    if gate is not None:
        y = gated(tl.load(row_at(gate, rows)[:, None] + columns, live, 0.0), y, GELU)
    if residual is not None:
        y += tl.load(row_at(residual, rows)[:, None] + columns, live, 0.0).to(tl.float32)
    tl.store(row_at(out, rows)[:, None] + columns, y, live)


@triton.jit
def write_pairs(
    y, pairs, live, expert, first_output, bias, gate, out,
    N: tl.constexpr, PAIRS: tl.constexpr, GATE: tl.constexpr,
):  # fmt: skip
    """An expert's tile, whose rows are those pairs of a token and an expert. GATE is the spec."""
    GELU: tl.constexpr = GATE.gelu
    CLAMP: tl.constexpr = GATE.clamp
    if bias is not None:
        outputs = tl.minimum(first_output + tl.arange(0, y.shape[1]), N - 1)
        y += tl.load(bias + expert * N + outputs)[None, :]
    if GATE.relu2:
        y = tl.where(y < 0, 0.0, y * y)
    y, columns, exist = gate_pairs(y, first_output, N, PAIRS, GELU, CLAMP)
    live = live[:, None] & exist
    if gate is not None:
        y = gated(tl.load(row_at(gate, pairs)[:, None] + columns, live, 0.0), y, GELU, CLAMP)
    tl.store(row_at(out, pairs)[:, None] + columns, y, live)
