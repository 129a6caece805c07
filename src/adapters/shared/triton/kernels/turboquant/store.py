"""Writing to a TurboQuant cache, and rotating queries to meet its keys.

The rotation is a product with a [size, size] matrix, which serves any head size. So that it runs
on tensor cores, a program takes ROWS tokens, and one head of q, k or v. It makes COLUMNS of the
product at a time, which bounds its shared memory.
"""

import triton
import triton.language as tl

from ..cache import halves, place, rotated_head, saturated
from ..numbers import clamp_index, nearest
from ..softmax import load_queries, row_places

_LARGEST = tl.constexpr(65504.0)


@triton.jit
def _rotation_rows(rotation, rows, live, columns, H: tl.constexpr):
    at = rotation + rows[:, None] * H.size + columns[None, :]
    return tl.load(at, live[:, None] & (columns < H.size)[None, :], 0.0)


@triton.jit
def _store_fields(at, fields, first, stored, BITS: tl.constexpr, H: tl.constexpr):
    """Packs the fields of columns `first` onward into the rows that start at `at`."""
    COUNT: tl.constexpr = at.dtype.element_ty.primitive_bitwidth // BITS
    groups = tl.reshape(fields, [fields.shape[0], fields.shape[1] // COUNT, COUNT])
    packed = tl.sum(groups << (tl.arange(0, COUNT) * BITS)[None, None, :], 2)
    columns = first // COUNT + tl.arange(0, fields.shape[1] // COUNT)[None, :]
    tl.store(at[:, None] + columns, packed, stored[:, None] & (columns < H.size // COUNT))


@triton.jit
def _store_codes(side, slot, codes, first, BITS: tl.constexpr, H: tl.constexpr):
    block, offset, head, stored = slot
    at = side.data + place(side.strides, block, offset, head)
    if BITS == 4:
        _store_fields(at, codes, first, stored, 4, H)
    else:
        _store_fields(at, codes & 3, first, stored, 2, H)
        at_top = side.top_bits + place(side.top_strides, block, offset, head)
        _store_fields(at_top, codes >> 2, first, stored, 1, H)


@triton.jit
def _store_numbers(side, slot, numbers):
    block, offset, head, stored = slot
    tl.store(side.numbers + place(side.number_strides, block, offset, head), numbers, stored)


@triton.jit
def _store_fp8_keys(keys, slot, low, high, H: tl.constexpr):
    block, offset, head, stored = slot
    pairs = tl.arange(0, H.width // 2)[None, :]
    at = keys.data + place(keys.strides, block, offset, head)[:, None] + pairs
    mask = stored[:, None] & (pairs < H.size // 2)
    tl.store(at, saturated(tl.div_rn(low, keys.scale), H.largest), mask)
    tl.store(at + H.size // 2, saturated(tl.div_rn(high, keys.scale), H.largest), mask)


@triton.jit
def _store_keys(keys, slot, low, high, rotation, H: tl.constexpr, COLUMNS: tl.constexpr):
    P: tl.constexpr = H.packed
    low, high = saturated(low, _LARGEST), saturated(high, _LARGEST)
    squares = tl.sum(low * low + high * high, 1)
    rms = tl.where(squares > 0, tl.sqrt(squares / H.size), 1.0)[:, None]
    low, high = (low / rms).to(H.operand), (high / rms).to(H.operand)
    pairs = tl.arange(0, H.width // 2)
    decoded_squares = tl.zeros_like(squares)
    for first in range(0, H.size, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        upper = _rotation_rows(rotation, pairs, pairs < H.size // 2, columns, H)
        turned = tl.dot(low, upper, input_precision="ieee")
        lower = _rotation_rows(rotation, H.size // 2 + pairs, pairs < H.size // 2, columns, H)
        turned = tl.dot(high, lower, turned, input_precision="ieee")
        codes = tl.where(turned < 0, 1 << (P.key_bits - 1), 0)
        levels = tl.full(turned.shape, P.magnitudes[0], tl.float32)
        for edge in tl.static_range((1 << (P.key_bits - 1)) - 1):
            beyond = tl.abs(turned) > P.edges[edge]
            codes += beyond.to(tl.int32)
            levels = tl.where(beyond, P.magnitudes[edge + 1], levels)
        decoded_squares += tl.sum(tl.where(columns[None, :] < H.size, levels * levels, 0.0), 1)
        _store_codes(keys, slot, codes, first, P.key_bits, H)
    gain = tl.sqrt_rn(tl.div_rn(squares, decoded_squares))
    _store_numbers(keys, slot, saturated(gain, _LARGEST))


@triton.jit
def _store_values(values, slot, at, live, H: tl.constexpr):
    LAST: tl.constexpr = (1 << H.packed.value_bits) - 1.0
    dims = tl.arange(0, H.width)[None, :]
    v = tl.load(at[:, None] + dims, live[:, None] & (dims < H.size), 0.0)
    v = saturated(v.to(tl.float32), _LARGEST)
    # A minimum would drop a NaN, and this sum keeps it.
    lowest = tl.min(tl.where(dims < H.size, v, _LARGEST), 1) + tl.sum(v - v, 1)
    highest = tl.max(tl.where(dims < H.size, v, -_LARGEST), 1)
    minimum, step = lowest.to(tl.float16), tl.div_rn(highest - lowest, LAST).to(tl.float16)
    divisor = step.to(tl.float32)[:, None]
    steps = tl.where(divisor > 0, tl.div_rn(v - minimum.to(tl.float32)[:, None], divisor), 0.0)
    codes = nearest(tl.minimum(tl.maximum(steps, 0.0), LAST)).to(tl.int32)
    _store_codes(values, slot, codes, 0, H.packed.value_bits, H)
    low_bits = minimum.to(tl.uint16, bitcast=True).to(tl.int32)
    _store_numbers(values, slot, low_bits | (step.to(tl.uint16, bitcast=True).to(tl.int32) << 16))


@triton.jit(do_not_specialize=["tokens", "rope_rows", "blocks"])
def rotate_and_pack(
    tokens, qkv, positions, slots, rope, rope_rows, query_norm, query_eps, key_norm, key_eps,
    keys, values, blocks, rotation, H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    FIRST_KEY: tl.constexpr = H.kv_heads * H.group
    FIRST_VALUE: tl.constexpr = FIRST_KEY + H.kv_heads
    head = tl.program_id(0) % (FIRST_VALUE + H.kv_heads)
    rows = tl.program_id(0) // (FIRST_VALUE + H.kv_heads) * ROWS + tl.arange(0, ROWS)
    live = rows < tokens
    starts = qkv.data + rows.to(tl.int64) * qkv.stride + head * H.size
    numbers = tl.load(slots + rows, live, -1)
    block = numbers // H.block_size
    slot = (block, numbers % H.block_size, head % H.kv_heads, (numbers >= 0) & (block < blocks))
    if head >= FIRST_VALUE:
        _store_values(values, slot, starts, live, H)
        return

    pairs = tl.arange(0, H.width // 2)[None, :]
    at, mask = starts[:, None] + pairs, live[:, None] & (pairs < H.size // 2)
    position = clamp_index(tl.load(positions + rows, live, 0), rope_rows).to(tl.int64)
    cos, sin = halves(rope.data + position[:, None] * rope.stride + pairs, mask, H.size // 2)
    if head < FIRST_KEY:
        low, high = rotated_head(at, mask, cos, sin, query_norm, query_eps, H)
        tl.debug_barrier()  # several threads may hold one element, and all must have read it
        tl.store(at, low, mask)
        tl.store(at + H.size // 2, high, mask)
    else:
        low, high = rotated_head(at, mask, cos, sin, key_norm, key_eps, H)
        if H.fp8:
            _store_fp8_keys(keys, slot, low, high, H)
        else:
            _store_keys(keys, slot, low, high, rotation, H, COLUMNS)


@triton.jit(do_not_specialize=["tokens"])
def rotate_queries(
    tokens, queries, out, rotation, shrink,
    H: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """out = queries x rotation x shrink, for each head."""
    head = tl.program_id(0) % H.kv_heads
    rows = tl.program_id(0) // H.kv_heads * ROWS + tl.arange(0, ROWS)
    live, dims = rows < tokens * H.group, tl.arange(0, H.width)
    q, factor = load_queries(row_places(queries, 0, rows, head, H), live, shrink, H)
    starts = out.data + (rows // H.group).to(tl.int64) * out.stride
    starts += (head * H.group + rows % H.group) * H.size
    for first in range(0, H.size, COLUMNS):
        columns = first + tl.arange(0, COLUMNS)
        part = _rotation_rows(rotation, dims, dims < H.size, columns, H)
        turned = tl.dot(q, part, input_precision="ieee") * factor[:, None]
        mask = live[:, None] & (columns < H.size)[None, :]
        tl.store(starts[:, None] + columns[None, :], turned, mask)
