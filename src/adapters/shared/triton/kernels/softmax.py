"""What both attention kernels do with a tile of queries: load it, and fold keys into its softmax.

A tile's rows are (token, query head) pairs of one KV head, tokens outermost, so that grouped heads
share each key that is read. The state is (weighted values, highest score, sum of weights), in
float32 and in base 2.
"""

import triton
import triton.language as tl

from .cache import place
from .numbers import softcap

# Finite, so that a row which has seen no key yet computes no inf - inf.
LOWEST = tl.constexpr(-1e30)
# Weights are kept times 2^14. In float16, those of a long context would else round to nothing.
LIFT = tl.constexpr(14.0)
# Merging so many runs takes as long as attending to one tile of keys.
_MERGES_IN_A_TILE = tl.constexpr(12)
_LOG2_E = tl.constexpr(1.4426950408889634)
_EXPONENT = tl.constexpr(0x7F800000)


@triton.jit
def run_length(sizes, pieces):
    """In tiles of keys. A sequence takes a run's time and then its merge's, which it balances."""
    quickest = tl.sqrt(tl.max(sizes) / _MERGES_IN_A_TILE).to(tl.int32) + 1
    return tl.maximum(tl.cdiv(tl.sum(sizes), pieces), quickest)


@triton.jit
def claim(shares, index):
    """Sequence s has shares[s] of the programs. Gives this one's sequence, place and share."""
    ends = tl.cumsum(shares, 0)
    mine = (ends - shares <= index) & (index < ends)
    sequence = tl.sum((ends <= index).to(tl.int32))
    share = tl.sum(tl.where(mine, shares, 0))
    return sequence, index - tl.sum(tl.where(mine, ends - shares, 0)), share


@triton.jit
def ranges(batch, sequence, sequences, tokens, columns, H: tl.constexpr):
    """The first row, queries and length. One that does not fit the step has no queries."""
    live = sequence < sequences
    start = tl.load(batch.starts + sequence, live, 0)
    count = tl.load(batch.counts + sequence, live, 0)
    length = tl.load(batch.lengths + sequence, live, 0)
    fits = (start >= 0) & (count > 0) & (count <= tl.minimum(length, tokens - start))
    return start, tl.where(fits & ((length - 1) // H.block_size < columns), count, 0), length


@triton.jit
def row_offsets(matrix, start, rows, head, H: tl.constexpr):
    tokens, heads = (start + rows // H.group).to(tl.int64), head * H.group + rows % H.group
    return tokens * matrix.stride + heads * H.size


@triton.jit
def row_places(matrix, start, rows, head, H: tl.constexpr):
    firsts = matrix.data + row_offsets(matrix, start, rows, head, H)
    return firsts[:, None] + tl.arange(0, H.width)[None, :]


@triton.jit
def row_mask(live, H: tl.constexpr):
    mask = live[:, None]
    return mask if H.size == H.width else mask & (tl.arange(0, H.width) < H.size)[None, :]


@triton.jit
def load_queries(at, live, scale, H: tl.constexpr):
    return as_operand(tl.load(at, row_mask(live, H), 0.0), scale, H)


@triton.jit
def as_operand(q, scale, H: tl.constexpr):
    """With each row's factor from product to score."""
    factor = tl.full([q.shape[0]], 1.0, tl.float32) * scale
    if q.dtype == tl.bfloat16 and H.operand == tl.float16:
        # Dividing by a power of two brings any row into float16's range, and loses no bit.
        peak = tl.maximum(tl.max(tl.abs(q.to(tl.float32)), 1), 1e-20)
        unit = (peak.to(tl.int32, bitcast=True) & _EXPONENT).to(tl.float32, bitcast=True)
        q, factor = q.to(tl.float32) / unit[:, None], factor * unit
    return q.to(H.operand), factor


@triton.jit
def empty_state(ROWS: tl.constexpr, H: tl.constexpr):
    WIDTH: tl.constexpr = H.width
    top = tl.full([ROWS], LOWEST, tl.float32)
    return tl.zeros([ROWS, WIDTH], tl.float32), top, tl.zeros([ROWS], tl.float32)


@triton.jit
def key_places(strides, block, offset, head, STRETCH: tl.constexpr):
    """Of each key in a tile. Only a stretch's first costs 64-bit arithmetic in the loop."""
    firsts = place(strides, block, offset, head)[:, None]
    KEYS: tl.constexpr = block.shape[0] * STRETCH
    places = tl.reshape(firsts + tl.arange(0, STRETCH)[None, :] * strides[1], [KEYS])
    # The compiler loses the alignment at a reshape, and would load single elements.
    BITS: tl.constexpr = strides[0] | strides[1] | strides[2] | 16
    return tl.multiple_of(places, BITS & -BITS)


@triton.jit
def read_heads(plane, block, offset, head, live, H: tl.constexpr, STRETCH: tl.constexpr):
    """Unused slots may hold NaN, so they are not read at all."""
    at = plane.data + key_places(plane.strides, block, offset, head, STRETCH)[:, None]
    return tl.load(at + tl.arange(0, H.width)[None, :], row_mask(live, H), 0.0)


@triton.jit
def _read_pairs(plane, block, offset, head, live, H: tl.constexpr, STRETCH: tl.constexpr):
    """The even and the odd bytes of each head. Only 16-bit loads can transpose as they go."""
    at = plane.data + key_places(plane.strides, block, offset, head, STRETCH)[:, None]
    pairs = tl.arange(0, H.width // 2)[None, :]
    mask = live[:, None] if H.size == H.width else live[:, None] & (pairs < H.size // 2)
    both = tl.load(at.to(tl.pointer_type(tl.uint16)) + pairs, mask, 0)
    stored: tl.constexpr = plane.data.dtype.element_ty
    even, odd = both.to(tl.uint8), (both >> 8).to(tl.uint8)
    return even.to(stored, bitcast=True), odd.to(stored, bitcast=True)


@triton.jit
def _mix(mixed, decay, weights, v, scales, H: tl.constexpr):
    if scales is not None:
        v *= scales[:, None]
    mixed *= decay[:, None]
    return tl.dot(weights.to(H.operand), v.to(H.operand), mixed, input_precision="ieee")


@triton.jit
def _scales(plane, block, offset, head, live, STRETCH: tl.constexpr):
    at = plane.scales + key_places(plane.scale_strides, block, offset, head, STRETCH)
    return tl.load(at, live, 0.0)


@triton.jit
def tile_blocks(
    tile, first, end, table, blocks,
    H: tl.constexpr, KEYS: tl.constexpr, STRETCH: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Each stretch's block and offset, and which of the tile's keys are in use."""
    seen = tile + tl.arange(0, KEYS)
    live = tl.full([KEYS], True, tl.int1)
    if MASKED:
        live = seen < end if H.window is None else (seen >= first) & (seen < end)
    starts = (tile + tl.arange(0, KEYS // STRETCH) * STRETCH).to(tl.uint32)
    block = tl.load(table + starts // H.block_size, starts < end.to(tl.uint32), 0)
    block = tl.minimum(block.to(tl.uint32), blocks.to(tl.uint32) - 1)
    offset = 0 if H.block_size == STRETCH else (starts % H.block_size).to(tl.int32)
    return block, offset, live


@triton.jit
def cap_scores(scores, factor, H: tl.constexpr):
    """They stay in their own unit, which `factor` brings to base 2."""
    if H.softcap is not None:
        scores = softcap(scores, (1 / factor)[:, None] * (_LOG2_E * H.softcap))
    return scores


@triton.jit
def hide_keys(scores, tile, positions, reach, end, H: tl.constexpr):
    """A row sees up to its `reach`, and as far back from its position as the window goes."""
    seen = tile + tl.arange(0, scores.shape[1])
    visible = seen[None, :] <= tl.minimum(reach, end - 1)[:, None]
    if H.window is not None:
        visible &= seen[None, :] > positions[:, None] - H.window
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def fold_keys(
    state, q, factor, positions, first, end, table, keys, values, blocks, head,
    H: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr, horizons=None,
):  # fmt: skip
    """Keys `first` to `end`. Unless MASKED they are whole tiles, and every row sees them all.

    A tile is made of stretches of keys, none of which crosses the end of a block.
    """
    STRETCH: tl.constexpr = min(KEYS, H.block_size & -H.block_size)
    mixed, top, total = state
    if H.paired:
        mixed = tl.split(tl.reshape(mixed, [q.shape[0], q.shape[1] // 2, 2]))
    for tile in range(first // STRETCH * STRETCH, end, KEYS):
        block, offset, live = tile_blocks(tile, first, end, table, blocks, H, KEYS, STRETCH, MASKED)
        k = read_heads(keys, block, offset, head, live, H, STRETCH).to(H.operand)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")
        if H.int8:
            scores *= _scales(keys, block, offset, head, live, STRETCH)[None, :]
        scores = cap_scores(scores, factor, H)
        if MASKED:
            reach = positions if horizons is None else horizons
            scores = hide_keys(scores, tile, positions, reach, end, H)
        highest = tl.maximum(top, tl.max(scores, 1) * factor - LIFT)
        weights = tl.exp2(scores * factor[:, None] - highest[:, None])
        decay = tl.exp2(top - highest)
        top, total = highest, total * decay + tl.sum(weights, 1)
        scales = _scales(values, block, offset, head, live, STRETCH) if H.int8 else None
        if H.paired:
            even, odd = _read_pairs(values, block, offset, head, live, H, STRETCH)
            mixed = (
                _mix(mixed[0], decay, weights, even, scales, H),
                _mix(mixed[1], decay, weights, odd, scales, H),
            )
        else:
            v = read_heads(values, block, offset, head, live, H, STRETCH)
            mixed = _mix(mixed, decay, weights, v, scales, H)
    if H.paired:
        mixed = tl.interleave(mixed[0], mixed[1])
    return mixed, top, total


@triton.jit
def fold_sinks(state, sinks, rows, head, wanted, H: tl.constexpr):
    """Each row's sink, as one more key with a value of 0. Of several runs, only one wants it."""
    mixed, top, total = state
    score = tl.load(sinks + head * H.group + rows % H.group) * _LOG2_E
    score = tl.where(wanted, score, float("-inf"))
    highest = tl.maximum(top, score)
    decay = tl.exp2(top - highest)
    return mixed * decay[:, None], highest, total * decay + tl.exp2(score - highest)


@triton.jit
def oldest_key(position, H: tl.constexpr):
    return position * 0 if H.window is None else tl.maximum(position + 1 - H.window, 0)
