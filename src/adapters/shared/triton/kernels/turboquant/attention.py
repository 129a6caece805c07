"""Folding a TurboQuant cache into a tile of queries' softmax, straight from its codes.

The products take the keys' levels and the values' codes as they are. A key's gain multiplies its
score and a value's step its weight, and the values' offsets are summed apart. Unless the keys are
fp8, the queries have been rotated as the keys were.
"""

import triton
import triton.language as tl

from ..softmax import LIFT, cap_scores, hide_keys, key_places, read_heads, tile_blocks
from .codes import interleaved, quarters, unpack_keys, unpack_values, widen_codes

_HALF_BIAS = tl.constexpr(15.0)


@triton.jit
def _read_rows(
    data, strides, block, offset, head, PER_ELEMENT: tl.constexpr, H: tl.constexpr,
    STRETCH: tl.constexpr,
):  # fmt: skip
    """Unused slots are read too: any bits make a finite code, and their weight is 0."""
    columns = tl.arange(0, H.width // PER_ELEMENT)[None, :]
    at = data + key_places(strides, block, offset, head, STRETCH)[:, None] + columns
    return tl.load(at) if H.size == H.width else tl.load(at, columns < H.size // PER_ELEMENT, 0)


@triton.jit
def _read_words(
    side, block, offset, head, BITS: tl.constexpr, TOP_BIT: tl.constexpr, H: tl.constexpr,
    STRETCH: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    if BITS == 4:
        words = _read_rows(side.data, side.strides, block, offset, head, 4, H, STRETCH)
    else:
        pairs = _read_rows(side.data, side.strides, block, offset, head, 8, H, STRETCH)
        tops = _read_rows(side.top_bits, side.top_strides, block, offset, head, 8, H, STRETCH)
        words = widen_codes(pairs, tops, TOP_BIT, DEPTH)
    return words


@triton.jit
def _read_numbers(side, block, offset, head, live, STRETCH: tl.constexpr):
    at = side.numbers + key_places(side.number_strides, block, offset, head, STRETCH)
    return tl.load(at, live, 0)


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _read_gains(keys, block, offset, head, live, H: tl.constexpr, STRETCH: tl.constexpr):
    """Each with its neighbour if it can be: only loads of 32 bits or more are made ahead."""
    if H.packed.paired_gains:
        places = key_places(keys.number_strides, block, offset, head, STRETCH)
        both = tl.load(keys.numbers.to(tl.pointer_type(tl.int32)) + (places >> 1), live, 0)
        # Stretches start at even places, so which half is wanted never changes.
        within = tl.arange(0, live.shape[0]) * keys.number_strides[1]
        gains = _half(both >> ((within + head * keys.number_strides[2]) % 2 * 16))
    else:
        gains = _read_numbers(keys, block, offset, head, live, STRETCH).to(tl.float32)
    return gains


@triton.jit
def _dot(left, right, total):
    return tl.dot(left, right.to(left.dtype), total, input_precision="ieee")


@triton.jit
def fold_packed(
    state, q, factor, positions, first, end, table, keys, values, blocks, head,
    H: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """As `fold_keys`."""
    P: tl.constexpr = H.packed
    STRETCH: tl.constexpr = min(KEYS, H.block_size & -H.block_size)
    mixed, top, total = state
    mixed, offsets = quarters(mixed), tl.zeros_like(total)
    parts = q if H.fp8 else quarters(q)
    for tile in range(first // STRETCH * STRETCH, end, KEYS):
        block, offset, live = tile_blocks(tile, first, end, table, blocks, H, KEYS, STRETCH, MASKED)
        ranges = _read_numbers(values, block, offset, head, live, STRETCH)
        scores = tl.zeros([q.shape[0], KEYS], tl.float32)
        if H.fp8:
            k = read_heads(keys, block, offset, head, live, H, STRETCH).to(H.operand)
            scores = _dot(q, tl.trans(k), scores)
        else:
            gains = _read_gains(keys, block, offset, head, live, H, STRETCH)
            words = _read_words(keys, block, offset, head, P.key_bits, 3, H, STRETCH, H.width // 4)
            levels = unpack_keys(tl.trans(words), P)
            for part in tl.static_range(4):
                scores = _dot(parts[part], levels[part], scores)
            scores *= gains[None, :]
        scores = cap_scores(scores, factor, H)
        if MASKED:
            scores = hide_keys(scores, tile, positions, positions, end, H)
        step = _half(ranges >> 16)
        middle = _half(ranges) + step * (1 << (P.value_bits - 1))
        # It is weight times step that must fit float16, so that is what the maximum is taken of.
        # A float16's bits are within 0.1 of its logarithm, or above it if it is subnormal.
        sizes = scores * factor[:, None] + (ranges.to(tl.float32) * 2.0**-26)[None, :]
        highest = tl.maximum(top, tl.max(sizes, 1) - (LIFT + _HALF_BIAS))
        weights = tl.exp2(scores * factor[:, None] - highest[:, None])
        decay = tl.exp2(top - highest)
        top, total = highest, total * decay + tl.sum(weights, 1)
        offsets = offsets * decay + tl.sum(weights * middle[None, :], 1)
        scaled = (weights * step[None, :]).to(H.operand)
        codes = unpack_values(
            _read_words(values, block, offset, head, P.value_bits, 2, H, STRETCH, KEYS), P
        )
        mixed = (
            _dot(scaled, codes[0], mixed[0] * decay[:, None]),
            _dot(scaled, codes[1], mixed[1] * decay[:, None]),
            _dot(scaled, codes[2], mixed[2] * decay[:, None]),
            _dot(scaled, codes[3], mixed[3] * decay[:, None]),
        )
    return interleaved(mixed) + offsets[:, None], top, total
