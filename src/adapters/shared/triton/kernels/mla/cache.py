"""The latent cache: where a token lies in a plane, and the writes, fused with norm and rotation.

A plane is [blocks, block size, 1, width]. One program takes one token, with all its query heads,
so that the angles are read once.
"""

import triton
import triton.language as tl

from ..numbers import clamp_index, inverse_rms
from ..pdl import await_inputs, let_next_start
from ..rows import row_at


@triton.jit
def read_rows(firsts, live, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """SIZE values from each pointer, padded with zeros. Unused slots may hold NaN."""
    columns = tl.arange(0, WIDTH)[None, :]
    mask = live[:, None] if SIZE == WIDTH else live[:, None] & (columns < SIZE)
    return tl.load(firsts[:, None] + columns, mask, 0.0)


@triton.jit
def find_keys(table, first, end, blocks, H: tl.constexpr, KEYS: tl.constexpr):
    """The block and offset of each stretch of a tile. No stretch crosses the end of a block."""
    STRETCH: tl.constexpr = min(KEYS, H.block_size & -H.block_size)
    starts = (first + tl.arange(0, KEYS // STRETCH) * STRETCH).to(tl.uint32)
    block = tl.load(table + starts // H.block_size, starts < tl.cast(end, tl.uint32), 0)
    offset = tl.zeros_like(starts) if H.block_size == STRETCH else starts % H.block_size
    return tl.minimum(block.to(tl.uint32), blocks.to(tl.uint32) - 1), offset


@triton.jit
def read_keys(plane, block, offset, live, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Only a stretch's first key costs 64-bit arithmetic."""
    KEYS: tl.constexpr = live.shape[0]
    places = block.to(tl.int64) * plane.block_stride + offset.to(tl.int64) * plane.token_stride
    if block.shape[0] < KEYS:
        within = tl.arange(0, KEYS // block.shape[0]) * plane.token_stride
        places = tl.reshape(places[:, None] + within[None, :], [KEYS])
        # The compiler loses the alignment at a reshape, and would load single elements.
        BITS: tl.constexpr = plane.block_stride | plane.token_stride | 16
        places = tl.multiple_of(places, BITS & -BITS)
    return read_rows(plane.data + places, live, SIZE, WIDTH)


@triton.jit
def _write(plane, slot, blocks, columns, live, x, scale, H: tl.constexpr):
    block, offset = slot // H.block_size, slot % H.block_size
    if H.fp8:
        x = tl.div_rn(x, scale)
    x = tl.where(x > H.largest, H.largest, tl.where(x < -H.largest, -H.largest, x))
    at = plane.data + block.to(tl.int64) * plane.block_stride + offset * plane.token_stride
    tl.store(at + columns, x.to(at.dtype.element_ty), live & (slot >= 0) & (block < blocks))


@triton.jit
def _pairs(INTERLEAVED: tl.constexpr, H: tl.constexpr):
    """The two columns of each pair that turns together, and which pairs there are."""
    pairs = tl.arange(0, H.rotary_width // 2)
    low = 2 * pairs if INTERLEAVED else pairs
    return low, low + (1 if INTERLEAVED else H.rotary_size // 2), pairs < H.rotary_size // 2


@triton.jit
def _angles(rope, rope_rows, position, H: tl.constexpr):
    first, second, live = _pairs(False, H)
    at = row_at(rope, clamp_index(position, rope_rows))
    return tl.load(at + first, live, 0.0), tl.load(at + second, live, 0.0)


@triton.jit
def _rotate_heads(
    first, cos, sin,
    HEADS: tl.constexpr, SIZE: tl.constexpr, INTERLEAVED: tl.constexpr, H: tl.constexpr,
):  # fmt: skip
    low, high, paired = _pairs(INTERLEAVED, H)
    for head in range(0, HEADS, 16):
        heads = (head + tl.arange(0, 16))[:, None]
        at, live = first + heads * SIZE, (heads < HEADS) & paired[None, :]
        x = tl.load(at + low[None, :], live, 0.0).to(tl.float32)
        y = tl.load(at + high[None, :], live, 0.0).to(tl.float32)
        tl.debug_barrier()  # several threads may hold one element, and all must have read it
        tl.store(at + low[None, :], x * cos[None, :] - y * sin[None, :], live)
        tl.store(at + high[None, :], y * cos[None, :] + x * sin[None, :], live)


@triton.jit(do_not_specialize=["rope_rows", "blocks"])
def store_latent(
    queries, compressed, positions, slots, rope, rope_rows, norm, eps,
    latents, rotaries, blocks, scale, H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    token = tl.program_id(0)
    slot, row = tl.load(slots + token), row_at(compressed, token)
    cos, sin = _angles(rope, rope_rows, tl.load(positions + token), H)
    columns = tl.arange(0, H.latent_width)
    live = columns < H.latent_size
    gains = tl.load(norm + columns, live, 0.0)
    low, high, paired = _pairs(H.interleaved, H)

    # Every load comes before the first store, so that they overlap.
    await_inputs(PDL)
    latent = tl.load(row + columns, live, 0.0).to(tl.float32)
    x = tl.load(row + H.latent_size + low, paired, 0.0).to(tl.float32)
    y = tl.load(row + H.latent_size + high, paired, 0.0).to(tl.float32)
    first = row_at(queries, token) + H.key_size
    _rotate_heads(first, cos, sin, H.heads, H.key_size + H.rotary_size, H.interleaved, H)

    latent = latent * inverse_rms(tl.sum(latent * latent), H.latent_size, eps) * gains
    _write(latents, slot, blocks, columns, live, latent, scale, H)
    _write(rotaries, slot, blocks, low, paired, x * cos - y * sin, scale, H)
    _write(rotaries, slot, blocks, high, paired, y * cos + x * sin, scale, H)


@triton.jit
def _layer_normed(row, columns, live, mean, factor, weight, bias):
    x = tl.load(row + columns, live, 0.0).to(tl.float32)
    y = (x - mean) * factor * tl.load(weight + columns, live, 0.0)
    return y + tl.load(bias + columns, live, 0.0)


@triton.jit(do_not_specialize=["rope_rows", "blocks"])
def store_index(
    queries, keys, positions, slots, rope, rope_rows, weight, bias, eps, plane, blocks, scale,
    H: tl.constexpr, X: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0)
    slot, row = tl.load(slots + token), row_at(keys, token)
    cos, sin = _angles(rope, rope_rows, tl.load(positions + token), H)

    columns = tl.arange(0, X.width)
    live = columns < X.size
    key = tl.load(row + columns, live, 0.0).to(tl.float32)
    mean = tl.sum(key) / X.size
    centred = tl.where(live, key - mean, 0.0)
    factor = inverse_rms(tl.sum(centred * centred), X.size, eps)
    key = _layer_normed(row, columns, live, mean, factor, weight, bias)
    _write(plane, slot, blocks, columns, live & (columns >= H.rotary_size), key, scale, H)

    low, high, paired = _pairs(False, H)
    x = _layer_normed(row, low, paired, mean, factor, weight, bias)
    y = _layer_normed(row, high, paired, mean, factor, weight, bias)
    _write(plane, slot, blocks, low, paired, x * cos - y * sin, scale, H)
    _write(plane, slot, blocks, high, paired, y * cos + x * sin, scale, H)

    _rotate_heads(row_at(queries, token), cos, sin, X.heads, X.size, False, H)
