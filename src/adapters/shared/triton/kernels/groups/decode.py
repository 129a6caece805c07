"""From a layer's words to its quads, its factors and its weights, all in registers.

Triton decodes a `dot`'s operand in the tensor cores' own layout only if it is made of loads and
constants. Else it goes through shared memory. So these join tensors where a range would be plainer.
"""

import triton
import triton.language as tl

from .ptx import fma_pairs, pick_bytes, twice

_BYTES = tl.constexpr(0x01010101)
# Levels are held this much smaller, and scales larger, which keeps small scales normal in float16.
_UNIT = tl.constexpr(2.0**-9)


@triton.jit
def _as_loaded(value, anywhere, turn):
    """The value, out of a load that never happens. Triton takes equal addresses to load equals."""
    return tl.load(anywhere + value, turn < 0, value)


@triton.jit
def per_quad(words, shifts):
    """A plane's [A, B, bits] as [A, B, 4], with each quad's fields lowest in their bytes."""
    spread = tl.reshape(words, [words.shape[0], words.shape[1], words.shape[2], 1]) >> shifts
    return tl.reshape(spread, [words.shape[0], words.shape[1], 4])


@triton.jit
def _stacked(first, second):
    return tl.permute(tl.join(first, second), (0, 1, 3, 2))


@triton.jit
def _plane(words, BITS: tl.constexpr):
    return _stacked(words, words >> BITS) & ((1 << BITS) - 1) * _BYTES


@triton.jit
def _entries(nibbles, L: tl.constexpr):
    """The table's bytes for a word's four lowest nibbles."""
    low = pick_bytes(L.table[0], L.table[1], nibbles & 0x7777)
    high = pick_bytes(L.table[2], L.table[3], nibbles & 0x7777)
    return pick_bytes(low, high, nibbles >> 1 & 0x4444 | 0x3210)


@triton.jit
def _entry(code, L: tl.constexpr):
    low, high = (
        tl.where(code & 4 == 0, L.table[0], L.table[1]),
        tl.where(code & 4 == 0, L.table[2], L.table[3]),
    )
    return tl.where(code & 8 == 0, low, high) >> (code & 3) * 8 & 255


@triton.jit
def quads_of(low, high, L: tl.constexpr, PTX: tl.constexpr):
    """[A, B, runs, 4], from planes as `per_quad` gives them. A byte less `L.zero` is a level."""
    A: tl.constexpr = low.shape[0]
    B: tl.constexpr = low.shape[1]
    if L.low == 8:
        quads = tl.reshape(low, [A, B, low.shape[2] // 4, 4])
    elif L.has_table and PTX:
        even, odd = _entries(low, L), _entries(low >> 16, L)
        quads = _stacked(pick_bytes(even, odd, 0x6420), pick_bytes(even, odd, 0x7531))
    else:
        quads = _plane(low, L.low)
        if L.high > 0:
            quads |= _plane(high, L.high) << L.low
        if L.has_table:
            codes, quads = quads, tl.zeros_like(quads)
            for place in tl.static_range(0, 32, 8):
                quads |= _entry(codes >> place, L) << place
    return quads


@triton.jit
def _float16(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _e4m3(bits):
    """By way of float16, since not every GPU has the type."""
    return _float16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 256.0


@triton.jit
def factor(bits, L: tl.constexpr, NAME: tl.constexpr):
    """The float32 that the lowest bits of an int32 stand for."""
    FIELD: tl.constexpr = getattr(L, NAME)
    if FIELD.kind == "float32":
        value = bits.to(tl.float32, bitcast=True)
    elif FIELD.kind == "bfloat16":
        value = (bits << 16).to(tl.float32, bitcast=True)
    elif FIELD.kind == "float16":
        value = _float16(bits)
    elif FIELD.kind == "e4m3":
        value = _e4m3(bits)
    elif FIELD.kind == "e8m0":
        value = tl.maximum((bits & 255) << 23, 1 << 22).to(tl.float32, bitcast=True) * 0.5
    else:
        value = bits.to(tl.int8 if FIELD.kind == "int8" else tl.uint8).to(tl.float32)
    return value


@triton.jit
def product(of_blocks, of_groups, by, L: tl.constexpr, NAME: tl.constexpr):
    """The "scales" or "minimums", of whichever levels the format has, times `by`."""
    if getattr(L, NAME) is not None:
        by = by * factor(of_blocks, L, NAME)
    if getattr(L, "sub" + NAME) is not None:
        by = by * factor(of_groups, L, "sub" + NAME)
    return by


@triton.jit
def factors_of(factors, n, L: tl.constexpr):
    """The first word of each output's."""
    return factors + (n & -L.band) * L.factor_words + (n & L.band - 1)


@triton.jit
def _words(
    rows, first, COUNT: tl.constexpr, LENGTH: tl.constexpr, WHOLE: tl.constexpr,
    STRIDE: tl.constexpr = 1,
):  # fmt: skip
    each = first + tl.arange(0, COUNT)[None, :]
    if WHOLE:
        words = tl.load(rows[:, None] + each * STRIDE)
    else:
        words = tl.load(rows[:, None] + each * STRIDE, each < LENGTH, 0)
    return words


@triton.jit
def read_field(
    factors, n, turn, L: tl.constexpr, NAME: tl.constexpr, DEPTH: tl.constexpr, RUNS: tl.constexpr
):
    """[outputs, RUNS], for a turn's inputs. It loads words: Triton pipelines nothing smaller."""
    FIELD: tl.constexpr = getattr(L, NAME)
    bits = 0
    if FIELD is not None:
        N: tl.constexpr = n.shape[0]
        COUNT: tl.constexpr = (DEPTH + FIELD.span - 1) // FIELD.span
        WORDS: tl.constexpr = (COUNT * FIELD.size + 3) // 4
        byte = turn * DEPTH // FIELD.span * FIELD.size
        first = turn * WORDS if DEPTH * FIELD.size >= 4 * FIELD.span else byte // 4
        rows = factors_of(factors, n, L) + FIELD.first * L.band
        bits = _words(rows, first, WORDS, FIELD.words, FIELD.words % WORDS == 0, L.band)
        if COUNT * FIELD.size < 4:
            bits >>= _as_loaded(tl.full([1, 1], byte % 4 * 8, tl.int32), factors, turn)
        if COUNT == 4 * WORDS:
            bits = tl.join(bits, bits >> 16)
        if COUNT > WORDS:
            bits = tl.join(bits, bits >> 8 * FIELD.size)
        bits = tl.broadcast_to(tl.reshape(bits, [N, COUNT, 1]), [N, COUNT, RUNS // COUNT])
        bits = tl.reshape(bits, [N, RUNS])
    return bits


@triton.jit
def _read_plane(plane, n, turn, BITS: tl.constexpr, GROUPS: tl.constexpr, L: tl.constexpr):
    words = 0
    if BITS > 0:
        COUNT: tl.constexpr = GROUPS * BITS
        rows = plane + n * L.code_words
        words = _words(rows, turn * COUNT, COUNT, L.groups * BITS, L.groups % GROUPS == 0)
        words = tl.reshape(words, [n.shape[0], GROUPS, BITS])
        if BITS < 4:
            words = per_quad(words, _as_loaded(tl.arange(0, 4 // BITS) * 2 * BITS, plane, turn))
    return words


@triton.jit
def _by_run(values):
    return tl.reshape(values, [values.shape[0], values.shape[1], 1, 1])


@triton.constexpr_function
def _both_halves(power, dtype):
    """Plus or minus a power of two, or 0, in each half of a word."""
    bias, fraction = (127, 7) if dtype.is_bf16() else (15, 10)
    exponent = int(abs(power) * 2.0**bias).bit_length() - 1 if power else 0
    return (exponent << fraction) * 0x10001 - (0x7FFF8000 if power < 0 else 0)


@triton.constexpr_function
def _in_one_step(layout, dtype):
    """bfloat16 has the range to scale a subnormal code, and the offset must not need rounding."""
    return dtype.is_bf16() and not layout.zero_points


@triton.constexpr_function
def shrinkage(layout, dtype, ptx):
    """How many times too small the decoded weights are."""
    return 2.0**40 if ptx and _in_one_step(layout, dtype) else 1.0


@triton.constexpr_function
def _subnormal_step(layout, dtype):
    """The inverse of what a level of 1 is worth, as `_in_pairs` places it."""
    if layout.fp8:
        return 2.0**120 if dtype.is_bf16() else 2.0**8
    return 2.0**133 if dtype.is_bf16() else 2.0**24


@triton.jit
def _in_pairs(quads, scales, zeros, minimums, L: tl.constexpr, DTYPE: tl.constexpr):
    """Bytes 0 and 2 of each quad, as a word of two weights.

    A byte under a zero byte is a subnormal float, so one exact multiply-add makes it a level,
    and a second a weight. In bfloat16 one mostly does both, and leaves `shrinkage` to be undone.
    """
    if L.fp8:
        pairs = quads << 8 & -0x7FFF8000 | (quads & 0x007F007F) << (4 if DTYPE.is_bf16() else 7)
    else:
        pairs = quads & 0x00FF00FF
    offsets = 0 if L.minimums is None else twice(-minimums, DTYPE)
    scales = twice(scales, DTYPE)
    if _in_one_step(L, DTYPE):
        if L.zero > 0:
            offsets = fma_pairs(scales, L.zero * 0x10001 - 0x7FFF8000, 0, DTYPE)
    else:
        if L.zero_points:
            less = twice(zeros * -_UNIT, DTYPE)
        else:
            less = _both_halves(L.zero * -_UNIT, DTYPE)
        step = _both_halves(_subnormal_step(L, DTYPE) * _UNIT, DTYPE)
        pairs = fma_pairs(pairs, step, less, DTYPE)
    return fma_pairs(pairs, scales, offsets, DTYPE)


@triton.jit
def _in_floats(quads, scales, zeros, minimums, L: tl.constexpr):
    """Byte 0 of each quad."""
    levels = _e4m3(quads) if L.fp8 else (quads & 255).to(tl.float32) - zeros
    return levels * scales - minimums


@triton.jit
def weights_of(quads, fields, L: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr):
    """[A, runs, 2, 4, 2], from quads as [A, runs, 4], and fields as [A, runs] or [A, 1]."""
    PAIRED: tl.constexpr = PTX and not DTYPE.is_fp32()
    SMALLER: tl.constexpr = 1 / shrinkage(L, DTYPE, PTX)
    GAIN: tl.constexpr = _subnormal_step(L, DTYPE) * SMALLER if SMALLER < 1 else 1 / _UNIT
    quads = _stacked(quads, quads >> 8)
    scales = _by_run(product(fields[0], fields[1], GAIN if PAIRED else 1.0, L, "scales"))
    zeros, minimums = L.zero * 1.0, 0.0
    if L.zero_points:
        zeros = _by_run(factor(fields[3], L, "subminimums"))
    elif L.minimums is not None:
        minimums = _by_run(product(fields[2], fields[3], SMALLER, L, "minimums"))
    if PAIRED:
        words = _in_pairs(quads, scales, zeros, minimums, L, DTYPE)
        weights = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        even = _in_floats(quads, scales, zeros, minimums, L)
        weights = tl.join(even, _in_floats(quads >> 16, scales, zeros, minimums, L)).to(DTYPE)
    return weights


@triton.jit
def read_weights(
    codes, factors, n, turn,
    L: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
    BY_QUADS: tl.constexpr = False,
):  # fmt: skip
    """[outputs, DEPTH]: rows `n` of the layer, from input `turn * DEPTH`.

    With BY_QUADS, each run of 16 is in the order that `by_quads` gives the inputs.
    """
    N: tl.constexpr = n.shape[0]
    RUNS: tl.constexpr = DEPTH // 16
    n = n.to(tl.int64)
    low = _read_plane(codes, n, turn, L.low, DEPTH // 32, L)
    high = _read_plane(codes + L.groups * L.low, n, turn, L.high, DEPTH // 32, L)
    fields = (
        read_field(factors, n, turn, L, "scales", DEPTH, RUNS),
        read_field(factors, n, turn, L, "subscales", DEPTH, RUNS),
        read_field(factors, n, turn, L, "minimums", DEPTH, RUNS),
        read_field(factors, n, turn, L, "subminimums", DEPTH, RUNS),
    )
    quads = tl.reshape(quads_of(low, high, L, PTX), [N, RUNS, 4])
    weights = weights_of(quads, fields, L, DTYPE, PTX)
    if BY_QUADS:
        weights = tl.permute(weights, (0, 1, 3, 2, 4))
    return tl.reshape(weights, [N, DEPTH])


@triton.jit
def by_quads(x):
    """[inputs, rows], with the four inputs of each quad side by side."""
    runs = tl.reshape(x, [x.shape[0] // 16, 2, 4, 2, x.shape[1]])
    return tl.reshape(tl.permute(runs, (0, 2, 1, 3, 4)), x.shape)
