"""The paged cache: where a token's head lies, and the write, fused with norm and rotation.

qkv is [tokens, (heads + 2 * kv heads) * size]. One program takes one KV head of one token, with
the query heads that share it, so that the angles are read once. A head is held as its two halves,
because rotation pairs element i with element i + size / 2.
"""

import triton
import triton.language as tl

from .numbers import clamp_index, inverse_rms, nearest, step_size
from .pdl import await_inputs, let_next_start


@triton.jit
def place(strides, block, offset, head):
    """In 64 bits: a plane may hold more than 2^31 elements."""
    return block.to(tl.int64) * strides[0] + (offset * strides[1] + head.to(tl.int64) * strides[2])


@triton.jit
def halves(at, live, HALF: tl.constexpr):
    return tl.load(at, live, 0.0).to(tl.float32), tl.load(at + HALF, live, 0.0).to(tl.float32)


@triton.jit
def rotated_head(at, live, cos, sin, norm, eps, H: tl.constexpr):
    low, high = halves(at, live, H.size // 2)
    if norm is not None:
        pairs = tl.arange(0, H.width // 2)[None, :]
        low_weight, high_weight = halves(norm + pairs, pairs < H.size // 2, H.size // 2)
        factor = inverse_rms(tl.sum(low * low + high * high, 1, keep_dims=True), H.size, eps)
        low, high = low * factor * low_weight, high * factor * high_weight
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def saturated(x, largest: tl.constexpr):
    """It keeps a NaN."""
    return tl.where(x > largest, largest, tl.where(x < -largest, -largest, x))


@triton.jit
def encoded(x, scale, H: tl.constexpr):
    if H.int8:
        x = nearest(tl.div_rn(x, scale))
    elif H.fp8:
        x = tl.div_rn(x, scale)
    return saturated(x, H.largest)


@triton.jit
def _write(plane, slot, head, low, high, H: tl.constexpr):
    block, offset = slot // H.block_size, slot % H.block_size
    scale = plane.scale
    if H.int8:
        scale = step_size(tl.max(tl.maximum(tl.abs(low), tl.abs(high))), 127.0)
        tl.store(plane.scales + place(plane.scale_strides, block, offset, head), scale)
    pairs = tl.arange(0, H.width // 2)[None, :]
    at = plane.data + place(plane.strides, block, offset, head) + pairs
    stored: tl.constexpr = plane.data.dtype.element_ty
    tl.store(at, encoded(low, scale, H).to(stored), pairs < H.size // 2)
    tl.store(at + H.size // 2, encoded(high, scale, H).to(stored), pairs < H.size // 2)


@triton.jit(do_not_specialize=["rope_rows", "blocks"])
def rotate_and_store(
    qkv, qkv_stride, positions, slots, rope, rope_stride, rope_rows,
    query_norm, query_eps, key_norm, key_eps, keys, values, blocks,
    H: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    token, head = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads
    slot = tl.load(slots + token)
    position = clamp_index(tl.load(positions + token), rope_rows)
    pairs = tl.arange(0, H.width // 2)[None, :]
    live = pairs < H.size // 2
    cos, sin = halves(rope + position.to(tl.int64) * rope_stride + pairs, live, H.size // 2)
    row = qkv + token.to(tl.int64) * qkv_stride + pairs
    await_inputs(PDL)

    key_at = row + (H.kv_heads * H.group + head) * H.size
    key_low, key_high = rotated_head(key_at, live, cos, sin, key_norm, key_eps, H)
    value_low, value_high = halves(key_at + H.kv_heads * H.size, live, H.size // 2)

    members = tl.arange(0, H.group_width)[:, None]
    query_at, query_live = row + (head * H.group + members) * H.size, live & (members < H.group)
    low, high = rotated_head(query_at, query_live, cos, sin, query_norm, query_eps, H)
    tl.debug_barrier()  # several threads may hold one element, and all must have read it
    tl.store(query_at, low, query_live)
    tl.store(query_at + H.size // 2, high, query_live)

    if (slot >= 0) & (slot // H.block_size < blocks):
        _write(keys, slot, head, key_low, key_high, H)
        _write(values, slot, head, value_low, value_high, H)
