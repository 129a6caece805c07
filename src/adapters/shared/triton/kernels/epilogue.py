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
def _columns(first_output, OUTPUTS: tl.constexpr, N: tl.constexpr, PAIRS: tl.constexpr):
    """A tile's columns of the result, and which exist."""
    STEP: tl.constexpr = 2 if PAIRS else 1
    columns = first_output // STEP + tl.arange(0, OUTPUTS // STEP)
    return columns[None, :], (columns < N // STEP)[None, :]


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
    columns, exist = _columns(first_output, OUTPUTS, N, PAIRS)
    return y, columns, exist


@triton.jit
def read_row(
    scales, zeros, residual, first_output,
    OUTPUTS: tl.constexpr, N: tl.constexpr, PAIRS: tl.constexpr,
):  # fmt: skip
    """What `write_tile` needs of a single row. Read before the product, it costs no wait."""
    columns, exist = _columns(first_output, OUTPUTS, N, PAIRS)
    return (
        1.0 if scales is None else tl.load(scales),
        0 if zeros is None else tl.load(zeros),
        0.0 if residual is None else tl.load(residual.data + columns, exist, 0.0),
    )


@triton.jit
def write_tile(
    sums, count, rows, first_output, scales, zeros, layer, gate, residual, out,
    N: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr = False, row=None,
):  # fmt: skip
    """With PAIRS, gate and up alternate in `sums`. Else `gate` may hold the gate's result.

    `row` is from `read_row`.
    """
    m = tl.minimum(rows, count - 1)
    weight_scales, weight_sums, bias = layer
    if scales is not None:
        scale = tl.load(scales + m)[:, None] if row is None else row[0]
        zero = tl.load(zeros + m)[:, None] if row is None else row[1]
        sums = (sums - zero * weight_sums).to(tl.float32) * (scale * weight_scales)
    y, columns, exist = gate_pairs(sums + bias, first_output, N, PAIRS, GELU)
    live = (rows < count)[:, None] & exist
    if gate is not None:
        y = gated(tl.load(row_at(gate, rows)[:, None] + columns, live, 0.0), y, GELU)
    if residual is not None:
        at = row_at(residual, rows)[:, None] + columns
        y += (tl.load(at, live, 0.0) if row is None else row[2]).to(tl.float32)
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
