"""[1, K] x a grouped [N, K] transposed, in about one instruction for each weight.

As in the float GEMV, weights go straight to registers, a turn ahead of their use. In a turn, each
thread takes one *unit* of every output's row: 32 codes, or 16 of 8 bits. It makes the unit's inputs
int16 with a power of two for a scale, which keeps more bits than they came with, and `dp2a` then
sums them with the codes exactly. FP8 codes are summed as floats.
"""

import triton
import triton.language as tl

from ..epilogue import read_layer, write_tile
from ..pdl import await_inputs
from .decode import factors_of, per_quad, product, quads_of
from .ptx import dot_quad, pick_bytes, widen_e4m3

_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def _read_plane(rows, units, WORDS: tl.constexpr):
    words = 0
    if WORDS > 0:
        words = tl.load(rows + units * WORDS + tl.arange(0, WORDS), eviction_policy="evict_first")
    return words


@triton.jit
def _read_field(rows, units, L: tl.constexpr, NAME: tl.constexpr):
    """[units, outputs, 1], or 2 where a unit has two of them."""
    FIELD: tl.constexpr = getattr(L, NAME)
    bits = 0
    if FIELD is not None:
        TYPE: tl.constexpr = (
            tl.int8 if FIELD.size == 1 else tl.int16 if FIELD.size == 2 else tl.int32
        )
        IN_WORD: tl.constexpr = 4 // FIELD.size
        if FIELD.span < L.unit:
            index = units * 2 + tl.arange(0, 2)
        else:
            index = units // (FIELD.span // L.unit)
        at = (rows + FIELD.first * L.band).to(tl.pointer_type(TYPE))
        bits = tl.load(at + ((index & -IN_WORD) * L.band + (index & IN_WORD - 1))).to(tl.int32)
    return bits


@triton.jit
def _read_turn(codes, factors, units, L: tl.constexpr):
    # Past the end it reads the last unit again, and the inputs there are zeros.
    units = tl.minimum(units, L.groups * 32 // L.unit - 1)
    return (
        _read_plane(codes, units, L.low * L.unit // 32),
        _read_plane(codes + L.groups * L.low, units, L.high),
        _read_field(factors, units, L, "scales"),
        _read_field(factors, units, L, "subscales"),
        _read_field(factors, units, L, "minimums"),
        _read_field(factors, units, L, "subminimums"),
    )


@triton.jit
def _read_inputs(x, units, L: tl.constexpr, UNIT: tl.constexpr):
    k = units * UNIT + tl.arange(0, UNIT // 8)[:, None] * 8 + tl.arange(0, 8)
    if tl.constexpr(L.inputs) % (units.shape[0] * UNIT) == 0:
        found = tl.load(x + k)
    else:
        found = tl.load(x + k, k < L.inputs, 0)
    return found


@triton.jit
def _fours(words):
    """The last axis, apart."""
    pairs = tl.reshape(words, [words.shape[0], words.shape[1], words.shape[2], 2, 2])
    even, odd = tl.split(pairs)
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _whole_inputs(x):
    """Two words for each quad, as [units, 1, runs, 4], and each unit's scale."""
    U: tl.constexpr = x.shape[0]
    peak = tl.reduce(tl.reduce(tl.abs(x), 2, _larger, True), 1, _larger, True)
    # Added to this, an input has its int16 in its lowest bits. It is infinite if any is not finite.
    large = (peak.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True) * 768.0
    step = (large.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True) * 2.0**-23
    whole = tl.reshape((x + large).to(tl.int32, bitcast=True), [U, 1, x.shape[1] // 2, 2, 4, 2])
    early, late = tl.split(tl.permute(whole, (0, 1, 2, 4, 5, 3)))
    first, second = tl.split(pick_bytes(early, late, 0x5410))
    return first, second, step


@triton.jit
def _dot(first, second, quads, total):
    first, second, quads = _fours(first), _fours(second), _fours(quads)
    for each in tl.static_range(4):
        total = dot_quad(first[each], second[each], quads[each], total)
    return total


@triton.jit
def _unit_sums(x, words, L: tl.constexpr):
    """[units, outputs]"""
    low, high, scales, subscales, minimums, subminimums = words
    x = x.to(tl.float32)
    if L.low < 4:
        low = per_quad(low, tl.arange(0, 4 // L.low) * 2 * L.low)
    if L.high > 0:
        high = per_quad(high, tl.arange(0, 4 // L.high) * 2 * L.high)
    if L.fp8:
        U: tl.constexpr = x.shape[0]
        pairs = widen_e4m3(tl.join(low.to(tl.int16), (low >> 16).to(tl.int16)))
        levels = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
        levels = levels.to(tl.float16, bitcast=True).to(tl.float32)
        terms = levels * tl.reshape(tl.permute(x, (0, 2, 1)), [U, 1, 4, 2, 2])
        sums = tl.sum(tl.reshape(terms, [U, low.shape[1], 16]), 2, keep_dims=True)
        y = sums * product(scales, 0, 1.0, L, "scales")
    else:
        first, second, step = _whole_inputs(x)
        totals = _dot(first, second, tl.full(first.shape, 0x01010101, tl.int32), 0)
        sums = _dot(first, second, quads_of(low, high, L, True), totals * -L.zero)
        if L.finest > 16:
            sums, totals = tl.sum(sums, 2, keep_dims=True), tl.sum(totals, 2, keep_dims=True)
        if L.zero_points:
            sums -= (subminimums & 255) * totals
        y = sums.to(tl.float32) * product(scales, subscales, step, L, "scales")
        if L.minimums is not None:
            y -= product(minimums, subminimums, totals * step, L, "minimums")
    return tl.sum(y, 2)


@triton.jit
def row_sums(x, codes, factors, n, L: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr):
    """[1, outputs], with rows `n` of the layer. It awaits its inputs."""
    UNIT: tl.constexpr = L.unit
    # In this order of axes, each thread gets a unit of every output's row.
    units, n = tl.arange(0, THREADS)[:, None, None], n[None, :, None]
    codes, factors = codes + n * L.code_words, factors_of(factors, n, L)

    words = _read_turn(codes, factors, units, L)
    await_inputs(PDL)
    a = _read_inputs(x, units, L, UNIT)
    sums = tl.zeros([THREADS, n.shape[1]], tl.float32)
    for done in range(THREADS, L.groups * 32 // UNIT, THREADS):
        next_words = _read_turn(codes, factors, done + units, L)
        next_a = _read_inputs(x, done + units, L, UNIT)
        sums += _unit_sums(a, words, L)
        a, words = next_a, next_words
    return tl.sum(sums + _unit_sums(a, words, L), 0)[None, :]


@triton.jit
def outputs_from(first, N: tl.constexpr, OUTPUTS: tl.constexpr):
    """Where none is past the end, their addresses are constants apart."""
    n = first.to(tl.int64) + tl.arange(0, OUTPUTS)
    return n if N % OUTPUTS == 0 else tl.minimum(n, N - 1)


@triton.jit
def group_gemv(
    x, codes, factors, bias, gate, residual, out,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, GELU: tl.constexpr,
    OUTPUTS: tl.constexpr, THREADS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    first, row = tl.program_id(0) * OUTPUTS, tl.arange(0, 1)
    n = outputs_from(first, N, OUTPUTS)
    layer = read_layer(None, None, bias, n)
    sums = row_sums(x.data, codes, factors, n, L, THREADS, PDL)
    write_tile(sums, 1, row, first, None, None, layer, gate, residual, out, N, PAIRS, GELU)
