"""TurboQuant's codes in registers: from a tile of 16-bit words to four tiles of float16.

A word holds four codes, and tile j takes code j of every word. No value moves between threads,
because the queries are split the same way, and the results are interleaved once, at the end.

NVIDIA's assembly works on two words at once, and holds the levels in registers. It takes 18
instructions for eight key codes and 9 for eight value codes. Other devices take plain arithmetic.
"""

import struct

import attrs
import triton
import triton.language as tl

from ......domain.cache.turboquant import FP8_BITS, Bits, key_edges, key_levels


@attrs.frozen(kw_only=True)
class Packing:
    """What the kernels are compiled for."""

    key_bits: int
    value_bits: int
    paired_gains: bool
    magnitudes: tuple[float, ...] = ()
    edges: tuple[float, ...] = ()
    pairs: tuple[int, ...] = ()
    """Eight magnitudes as float16, two in each number."""
    key_assembly: str | None = None
    value_assembly: str | None = None


def packing(bits: Bits, *, ptx: bool, paired_gains: bool) -> Packing:
    values = Packing(
        key_bits=bits.key,
        value_bits=bits.value,
        paired_gains=paired_gains,
        value_assembly=_value_assembly(2 ** (bits.value - 1)) if ptx else None,
    )
    if bits.key == FP8_BITS:
        return values
    magnitudes = key_levels(bits.key)[: 2 ** (bits.key - 1)]
    table = struct.pack("<8e", *(magnitudes * 2)[:8])
    return attrs.evolve(
        values,
        magnitudes=magnitudes,
        edges=key_edges(bits.key),
        pairs=struct.unpack("<4i", table),
        key_assembly=_key_assembly(table) if ptx else None,
    )


def _key_assembly(table: bytes) -> str:
    """`prmt` picks four of eight bytes, so the levels' low and high bytes are a table each."""
    low, high = (", ".join(map(str, struct.unpack("<2I", table[first::2]))) for first in (0, 1))
    return f"""{{
        .reg .b32 sizes, picks, low, high, signs, level<4>;
        and.b32 sizes, $4, 0x77777777;
        prmt.b32 picks, sizes, 0, 0x20;
        prmt.b32 low, {low}, picks;
        prmt.b32 high, {high}, picks;
        prmt.b32 level0, low, high, 0x6240;
        prmt.b32 level1, low, high, 0x7351;
        prmt.b32 picks, sizes, 0, 0x31;
        prmt.b32 low, {low}, picks;
        prmt.b32 high, {high}, picks;
        prmt.b32 level2, low, high, 0x6240;
        prmt.b32 level3, low, high, 0x7351;
        shl.b32 signs, $4, 12;
        lop3.b32 level0, level0, signs, 0x80008000, 0xf8;
        shl.b32 signs, $4, 8;
        lop3.b32 level1, level1, signs, 0x80008000, 0xf8;
        shl.b32 signs, $4, 4;
        lop3.b32 level2, level2, signs, 0x80008000, 0xf8;
        lop3.b32 $3, level3, $4, 0x80008000, 0xf8;
        mov.b32 $0, level0;
        mov.b32 $1, level1;
        mov.b32 $2, level2;
    }}"""


def _value_assembly(middle: int) -> str:
    """In the float16 1024 the lowest bit counts 1, and in 64 the fifth does."""
    low, high = (
        int.from_bytes(struct.pack("<e", base + middle) * 2, "little") for base in (1024, 64)
    )
    return f"""{{
        .reg .b32 upper, low, high, sum<4>;
        shr.b32 upper, $4, 8;
        lop3.b32 sum0, $4, 0x000f000f, 0x64006400, 0xea;
        lop3.b32 sum1, $4, 0x00f000f0, 0x54005400, 0xea;
        lop3.b32 sum2, upper, 0x000f000f, 0x64006400, 0xea;
        lop3.b32 sum3, upper, 0x00f000f0, 0x54005400, 0xea;
        mov.b32 low, {low};
        mov.b32 high, {high};
        sub.f16x2 $0, sum0, low;
        sub.f16x2 $1, sum1, high;
        sub.f16x2 $2, sum2, low;
        sub.f16x2 $3, sum3, high;
    }}"""


@triton.jit
def _assembled(words, ASSEMBLY: tl.constexpr):
    return tl.inline_asm_elementwise(
        ASSEMBLY, "=r,=r,=r,=r,r", [words], (tl.float16, tl.float16, tl.float16, tl.float16),
        is_pure=True, pack=2,
    )  # fmt: skip


@triton.jit
def _level(code, P: tl.constexpr):
    """`code` may have other bits above its four."""
    first = tl.where(code & 2 == 0, P.pairs[0], P.pairs[1])
    pair = tl.where(code & 4 == 0, first, tl.where(code & 2 == 0, P.pairs[2], P.pairs[3]))
    bits = (pair >> ((code & 1) << 4)) | ((code & 8) << 12)
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def unpack_keys(words, P: tl.constexpr):
    """The levels. Bit 3 of a code is its sign."""
    if P.key_assembly is None:
        w = words.to(tl.int32)
        tiles = _level(w, P), _level(w >> 4, P), _level(w >> 8, P), _level(w >> 12, P)
    else:
        tiles = _assembled(words, tl.constexpr(P.key_assembly))
    return tiles


@triton.jit
def _centred(code, P: tl.constexpr):
    return ((code & 15) - (1 << (P.value_bits - 1))).to(tl.float16)


@triton.jit
def unpack_values(words, P: tl.constexpr):
    """The codes less the middle one, which keeps the weights' rounding errors small."""
    if P.value_assembly is None:
        w = words.to(tl.int32)
        tiles = _centred(w, P), _centred(w >> 4, P), _centred(w >> 8, P), _centred(w >> 12, P)
    else:
        tiles = _assembled(words, tl.constexpr(P.value_assembly))
    return tiles


@triton.jit
def widen_codes(pairs, tops, TOP_BIT: tl.constexpr, DEPTH: tl.constexpr):
    """From 3-bit codes, eight to an element of each tile, to words for a product so deep."""
    low, top = pairs.to(tl.uint32), tops.to(tl.uint32)
    low = (low | (low << 8)) & 0x00FF00FF
    low = (low | (low << 4)) & 0x0F0F0F0F
    low = (low | (low << 2)) & 0x33333333
    top = (top | (top << 12)) & 0x000F000F
    top = (top | (top << 6)) & 0x03030303
    top = (top | (top << 3)) & 0x11111111
    nibbles = low | (top << TOP_BIT)
    if DEPTH >= 32:
        words = tl.interleave(nibbles.to(tl.uint16), (nibbles >> 16).to(tl.uint16))
    else:
        # This is slower. But after an interleave Triton 3.6 sums 32 at a time, even of 16.
        halves = nibbles[:, :, None] >> (16 * tl.arange(0, 2)).to(tl.uint32)[None, None, :]
        words = tl.reshape(halves.to(tl.uint16), [pairs.shape[0], 2 * pairs.shape[1]])
    return words


@triton.jit
def quarters(tile):
    """Tile j has every fourth column, from column j."""
    even, odd = tl.split(tl.reshape(tile, [tile.shape[0], tile.shape[1] // 4, 2, 2]))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def interleaved(parts):
    """Undoes `quarters`."""
    return tl.interleave(tl.interleave(parts[0], parts[2]), tl.interleave(parts[1], parts[3]))
