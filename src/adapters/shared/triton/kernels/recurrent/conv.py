"""The short causal convolution of [tokens, channels]. C is its `ConvSpec`.

`conv_steps` gives a program one piece of one sequence's state, whose window it slides over the
rows. That is all of a decode step. In a long sequence it stops where the window has left the
source behind: later states are copies of inputs, and `conv_tiles` computes later rows all at once.
"""

import triton
import triton.language as tl

from ..pdl import await_inputs
from ..rows import row_at
from .state import claim_tile, next_target, piece_at, place_of, rows_of


@triton.jit
def _read_weights(weight, bias, channels, C: tl.constexpr):
    TAPS: tl.constexpr = C.taps
    taps: tl.tuple = ()
    live = channels < C.channels
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight.data + tap * weight.stride + channels, live, 0.0),)
    return taps, 0.0 if bias is None else tl.load(bias + channels, live, 0.0)


@triton.jit
def _read_input(x, gates, rows, channels, live):
    y = tl.load(row_at(x, rows) + channels, live, 0.0).to(tl.float32)
    if gates is not None:
        y *= tl.load(row_at(gates[0], rows) + channels, live, 0.0).to(tl.float32)
    return y


@triton.jit
def _write_output(window, weights, gates, out, rows, channels, live, C: tl.constexpr):
    taps, bias = weights
    y = window[0] * taps[0] + bias
    for tap in tl.static_range(1, len(taps)):
        y += window[tap] * taps[tap]
    if C.silu:
        y *= tl.sigmoid(y)
    if gates is not None:
        y *= tl.load(row_at(gates[1], rows) + channels, live, 0.0).to(tl.float32)
    tl.store(row_at(out, rows) + channels, y, live)


@triton.jit(do_not_specialize=["tokens", "sequences", "short"])
def conv_steps(
    tokens, sequences, short, x, gates, weight, bias, out, batch,
    C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    SPAN: tl.constexpr = C.span
    HELD: tl.constexpr = C.taps - 1
    PIECES: tl.constexpr = C.channels // SPAN
    sequence, piece = tl.program_id(0) // PIECES, tl.program_id(0) % PIECES
    lanes = tl.arange(0, SPAN)
    channels = piece * SPAN + lanes
    weights, place = _read_weights(weight, bias, channels, C), place_of(batch, piece)
    start, count = rows_of(batch, sequence, sequences, tokens)
    source, resumes = piece_at(batch, place, tl.load(batch.sources + sequence))
    await_inputs(PDL)

    past: tl.tuple = ()
    for age in tl.static_range(HELD):
        past += (tl.load(source + age * SPAN + lanes, resumes & (count > 0), 0.0),)
    tl.debug_barrier()
    stepped = tl.where(count > short, tl.minimum(HELD, count), count)
    for index in range(stepped):
        row = start + index
        target, wanted = piece_at(batch, place, tl.load(batch.targets + row))
        window = past
        window += (_read_input(x, gates, row, channels, True),)
        _write_output(window, weights, gates, out, row, channels, True, C)
        past = window[1:]
        for age in tl.static_range(HELD):
            tl.store(target + age * SPAN + lanes, past[age], wanted)

    end = start + count
    last = next_target(batch, start + stepped, end)
    while last < end:
        copy, exists = piece_at(batch, place, tl.load(batch.targets + last))
        for age in tl.static_range(HELD):
            kept = _read_input(x, gates, last + 1 - HELD + age, channels, True)
            tl.store(copy + age * SPAN + lanes, kept, exists)
        last = next_target(batch, last + 1, end)


@triton.jit(do_not_specialize=["tokens", "sequences", "short"])
def conv_tiles(
    tokens, sequences, short, x, gates, weight, bias, out, batch,
    C: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, TURN: tl.constexpr,
    SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program takes [ROWS, SPAN], TURN rows at a time. Each tap rereads them, from the cache."""
    TAPS: tl.constexpr = C.taps
    SPANS: tl.constexpr = (C.channels + SPAN - 1) // SPAN
    channels = tl.program_id(0) % SPANS * SPAN + tl.arange(0, SPAN)[None, :]
    weights = _read_weights(weight, bias, channels, C)
    tile = tl.program_id(0) // SPANS
    start, first, end = claim_tile(batch, tile, sequences, tokens, short, ROWS, SEQUENCES)
    await_inputs(PDL)
    for row in range(first, tl.minimum(first + ROWS, end), TURN):
        rows = row + tl.arange(0, TURN)[:, None]
        live = (rows >= start + TAPS - 1) & (rows < end) & (channels < C.channels)
        window: tl.tuple = ()
        for tap in tl.static_range(TAPS):
            window += (_read_input(x, gates, rows + (tap + 1 - TAPS), channels, live),)
        _write_output(window, weights, gates, out, rows, channels, live, C)
