"""Kernels that take one row of [rows, WIDTH] at a time: what comes before and after a product.

`prepare` holds its whole row in registers, so that it reads it once however many passes it makes.
Where nothing depends on the whole row, several programs may share it.
"""

import triton
import triton.language as tl

from .numbers import clamp_index, gated, int8_code, inverse_rms, nearest, peak, step_size
from .pdl import await_inputs


@triton.jit
def row_at(matrix, row):
    return matrix.data + row.to(tl.int64) * matrix.stride


@triton.jit
def _rotate(x, PADDED: tl.constexpr, ROUNDS: tl.constexpr):
    """The Hadamard butterflies within blocks of 2^ROUNDS, nearest neighbours first."""
    signs = 1.0 - 2 * tl.arange(0, 2)[None, :, None]
    for turn in tl.static_range(ROUNDS):
        pairs = tl.reshape(x, [PADDED >> (turn + 1), 2, 1 << turn])
        # The pair's bits less its own are its partner's, for one shuffle at most.
        bits = pairs.to(tl.int32, bitcast=True)
        partners = (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
        x = tl.reshape(partners + signs * pairs, [PADDED])
    return x * (2.0 ** (-ROUNDS / 2))


@triton.jit(do_not_specialize=["x_rows", "fixed_zero"])
def prepare(
    x, x_rows, selected, orders, experts, norm, eps, out, scales, zeros, fixed_scale, fixed_zero,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, ROUNDS: tl.constexpr, SCHEME: tl.constexpr,
    SHARED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Selects, reorders, norms, rotates and quantises, each only if asked. It also embeds.

    With `experts`, each row takes its expert's order, and SHARED of them read one row of `x`.
    """
    spans: tl.constexpr = (WIDTH + PADDED - 1) // PADDED
    row = tl.program_id(0) // spans
    columns = tl.program_id(0) % spans * PADDED + tl.arange(0, PADDED)
    live, inputs = columns < WIDTH, columns
    if experts is not None:
        await_inputs(PDL)
        orders += tl.maximum(tl.load(experts + row), 0) * WIDTH
    if orders is not None:
        inputs = tl.load(orders + columns, live, 0)
    if norm is not None:
        gains = tl.load(norm + inputs, live, 0.0)
    if experts is None:
        await_inputs(PDL)
    source = row // SHARED if selected is None else clamp_index(tl.load(selected + row), x_rows)
    y = tl.load(row_at(x, source) + inputs, live, 0.0).to(tl.float32)
    if norm is not None:
        y = y * inverse_rms(tl.sum(y * y), WIDTH, eps) * gains
    if ROUNDS > 0:
        y = _rotate(y, PADDED, ROUNDS)
    if SCHEME == "fp8":
        scale = step_size(peak(y), 448.0)
        tl.store(scales + row, scale)
        # As a grouped layer's codes are: padded to 32, with the halves of each 16 interleaved.
        y = tl.reshape(tl.permute(tl.reshape(y, [PADDED // 16, 2, 8]), (0, 2, 1)), [PADDED])
        y, live = y * tl.div_rn(1.0, scale), columns < (WIDTH + 31) // 32 * 32
    elif SCHEME != "float":
        if SCHEME == "static":
            scale, zero = fixed_scale, fixed_zero * 1.0
        elif SCHEME == "symmetric":
            scale, zero = step_size(peak(y), 127.0), 0.0
        else:
            low = tl.minimum(tl.min(y), 0.0)
            scale = step_size(tl.maximum(tl.max(y), 0.0) - low, 255.0)
            zero = tl.clamp(nearest(-128.0 - tl.div_rn(low, scale)), -128.0, 127.0)
        # An int8 cannot hold NaN, so the scale carries it to the output.
        nan = 0.0 if SCHEME == "symmetric" else tl.sum(tl.where(y == y, 0.0, y))
        tl.store(scales + row, scale + nan)
        tl.store(zeros + row, tl.cast(zero, tl.int32))
        # A checkpoint's scheme is defined by division, which is slow.
        y = int8_code(y * tl.div_rn(1.0, scale) if ROUNDS > 0 else tl.div_rn(y, scale), zero)
    tl.store(row_at(out, row) + columns, y, live)


@triton.jit
def finish(
    sums, bias, residual, out,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """What a library's product leaves undone. With PAIRS, gate and up alternate in `sums`."""
    await_inputs(PDL)
    spans: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, first = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN
    STEP: tl.constexpr = 2 if PAIRS else 1
    read = first * STEP + tl.arange(0, SPAN * STEP)
    y = tl.load(row_at(sums, row) + read, read < WIDTH * STEP, 0.0).to(tl.float32)
    if bias is not None:
        y += tl.load(bias + read, read < WIDTH * STEP, 0.0)
    if PAIRS:
        gate, up = tl.split(tl.reshape(y, [SPAN, 2]))
        y = gated(gate, up, GELU)
    columns = first + tl.arange(0, SPAN)
    if residual is not None:
        y += tl.load(row_at(residual, row) + columns, columns < WIDTH, 0.0).to(tl.float32)
    tl.store(row_at(out, row) + columns, y, columns < WIDTH)
