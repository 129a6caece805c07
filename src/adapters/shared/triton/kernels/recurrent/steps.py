"""The gated delta rule and Mamba-2's scan, a token at a time and all in float32.

They are one recurrence over a head's [key_size, value_size] state:

    S = decay * S + outer(k, u);  out = q @ S

Mamba-2's `u` is `step * v`. The delta rule, which has `inputs.beta`, takes from `v` what the state
already holds for `k`. The state's columns never meet, so a program keeps VALUES of them in
registers, and even one sequence fills the device. H is the `ScanSpec`.
"""

import triton
import triton.language as tl

from ......ports.ops.recurrent import L2_EPS
from ..pdl import await_inputs
from ..rows import row_at
from .state import piece_at, place_of, rows_of

_L2_EPS = tl.constexpr(L2_EPS)


@triton.jit
def time_step(dt, bias, limits):
    """A softplus within limits. Adding a small number to 1 would lose it, hence the series."""
    x = dt.to(tl.float32) + bias
    e = tl.exp(-tl.abs(x))
    series = e * (1 + e * (-1 / 2 + e * (1 / 3 - e * (1 / 4))))
    step = tl.maximum(x, 0.0) + tl.where(e < 0.03, series, tl.log(1 + e))
    # Comparing keeps a NaN, which a minimum would drop.
    return tl.where(step < limits[0], limits[0], tl.where(step > limits[1], limits[1], step))


@triton.jit
def inverse_length(x, AXIS: tl.constexpr):
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, AXIS) + _L2_EPS)


@triton.jit
def read_keys(matrix, rows, head, dims, live, H: tl.constexpr):
    """The queries or keys that a head uses."""
    shared = head % H.key_heads if H.tiled else head // (H.heads // H.key_heads)
    return tl.load(
        row_at(matrix, rows) + shared * H.key_size + dims, live & (dims < H.key_size), 0.0
    )


@triton.jit
def state_tile(H: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr):
    """This program's turn among sequences, its head and columns, and its part of the piece."""
    TILES: tl.constexpr = (H.value_size + VALUES - 1) // VALUES
    index, dims = tl.program_id(0) // TILES, tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(0) % TILES * VALUES + tl.arange(0, VALUES)
    held = (dims < H.key_size) & (columns < H.value_size)
    return index // H.heads, index % H.heads, columns, dims * H.value_size + columns, held


@triton.jit(do_not_specialize=["tokens", "sequences", "short"])
def scan_steps(
    tokens, sequences, short, inputs, decay, skip, out, batch,
    H: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The sequences of up to `short` rows."""
    sequence, head, columns, cells, held = state_tile(H, KEYS, VALUES)
    rate, bias = tl.load(decay.rate + head), tl.load(decay.bias + head)
    if skip is not None:
        through = tl.load(skip + head)
    start, count = rows_of(batch, sequence, sequences, tokens)
    place = place_of(batch, head)
    source, resumes = piece_at(batch, place, tl.load(batch.sources + sequence))
    await_inputs(PDL)
    if (count == 0) | (count > short):
        return

    state = tl.load(source + cells, held & resumes, 0.0)
    tl.debug_barrier()
    dims = tl.arange(0, KEYS)
    outputs, live = head * H.value_size + columns, columns < H.value_size
    for index in range(count):
        row = start + index
        slot = tl.load(batch.targets + row)
        v = tl.load(row_at(inputs.v, row) + outputs, live, 0.0).to(tl.float32)
        dt = tl.load(row_at(inputs.dt, row) + head)
        if skip is None:
            beta = tl.load(row_at(inputs.beta, row) + head).to(tl.float32)
        target, wanted = piece_at(batch, place, slot)
        # These two pass through shared memory, and no load is moved above its barrier.
        q = read_keys(inputs.q, row, head, dims, True, H).to(tl.float32)
        k = read_keys(inputs.k, row, head, dims, True, H).to(tl.float32)

        step = time_step(dt, bias, decay.limits)
        state *= tl.exp(rate * step)
        if skip is None:
            q *= inverse_length(q, 0) * H.key_size**-0.5
            k *= inverse_length(k, 0)
            u = tl.sigmoid(beta) * (v - tl.sum(k[:, None] * state, 0))
        else:
            u = step * v
        state += k[:, None] * u
        tl.store(target + cells, state, held & wanted)
        y = tl.sum(q[:, None] * state, 0)
        if skip is not None:
            y += through * v
        tl.store(row_at(out, row) + outputs, y, live)
