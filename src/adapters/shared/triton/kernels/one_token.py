"""The cache's write and attention in one launch, for a step that is a single token.

Such a step's attention is all latency. No other token writes to the cache, so a program reads
HELD keys and their values while its query is still being computed. The new key and value
join from registers, as they are stored. Up to HELD keys need no merge. Those that no program
holds are shared out in runs, as in `decode`.
"""

import triton
import triton.language as tl

from .attention import leave_rows, merge_if_last
from .cache import encoded, place
from .numbers import clamp_index, inverse_rms
from .pdl import await_inputs, let_next_start
from .softmax import (
    LIFT,
    as_operand,
    cap_scores,
    fold_keys,
    fold_sinks,
    oldest_key,
    ranges,
    read_heads,
    row_mask,
    tile_blocks,
)
from .split_kv import run_keys


@triton.jit
def _by_column(data, low, high, H: tl.constexpr):
    """For each column of a head, `data[low + pair]` in the first half and `data[high + pair]`."""
    dims = tl.arange(0, H.width)[None, :]
    at = dims + tl.where(dims < H.size // 2, low, high - H.size // 2)
    return tl.load(data + at, dims < H.size, 0.0).to(tl.float32)


@triton.jit
def _turns(cos, sin, norm, H: tl.constexpr):
    """The factors on each element and on its partner, with a norm's gains."""
    sin = tl.where(tl.arange(0, H.width)[None, :] < H.size // 2, -sin, sin)
    if norm is not None:
        gains, partners = _with_partners(norm, H)
        cos, sin = cos * gains, sin * partners
    return cos, sin


@triton.jit
def _with_partners(data, H: tl.constexpr):
    return _by_column(data, 0, H.size // 2, H), _by_column(data, H.size // 2, 0, H)


@triton.jit
def _rotated(elements, turns, norm, eps, H: tl.constexpr):
    x, partners = elements
    y = x * turns[0] + partners * turns[1]
    if norm is not None:
        y *= inverse_rms(tl.sum(x * x, 1, keep_dims=True), H.size, eps)
    return y


@triton.jit
def _settled(x, PTX: tl.constexpr):
    """Or the compiler would wait for the values, to lay them out, before it asks for the keys."""
    if PTX:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)
    return x


@triton.jit
def _stored(plane, slot, head, x, writes, H: tl.constexpr):
    x = encoded(x, plane.scale, H).to(plane.data.dtype.element_ty)
    at = plane.data + place(plane.strides, slot // H.block_size, slot % H.block_size, head)
    rows, dims = tl.arange(0, x.shape[0]), tl.arange(0, H.width)[None, :]
    tl.store(tl.broadcast_to(at + dims, x.shape), x, row_mask(writes & (rows == 0), H))
    return x.to(tl.float32)


@triton.jit(do_not_specialize=["rope_rows", "columns", "blocks", "pieces"])
def store_and_decode(
    qkv, positions, slots, rope, rope_stride, rope_rows, query_norm, query_eps, key_norm, key_eps,
    out, batch, columns, keys, values, blocks, scale, sinks, partial, pieces,
    H: tl.constexpr, ROWS: tl.constexpr, HELD: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    let_next_start(PDL)
    STRETCH: tl.constexpr = min(KEYS, H.block_size & -H.block_size)
    run, head = tl.program_id(0) // H.kv_heads, tl.program_id(0) % H.kv_heads
    _, count, length = ranges(batch, run * 0, 1, 1, columns, H)
    slot, position = tl.load(slots), clamp_index(tl.load(positions), rope_rows)
    cached = tl.where(count == 1, length - 1, 0)
    oldest = oldest_key(cached, H)
    start = oldest // KEYS * KEYS
    tile = start + run * HELD
    # With no window, the block table is read without waiting for the length.
    room = columns * H.block_size
    block, offset, _ = tile_blocks(tile, 0, room, batch.tables, blocks, H, HELD, STRETCH, False)
    runs = tl.maximum(tl.minimum(tl.cdiv(cached - start, HELD), pieces), 1)
    if run >= runs:
        return
    seen, angles = tile + tl.arange(0, HELD), rope + position.to(tl.int64) * rope_stride
    live = (seen >= oldest) & (seen < cached)
    cos, sin = _by_column(angles, 0, 0, H), _by_column(angles + H.size // 2, 0, 0, H)
    v = read_heads(values, block, offset, head, live, H, STRETCH)
    k = read_heads(keys, block, offset, head, live, H, STRETCH).to(H.operand)
    v = _settled(v.to(H.operand), PDL)
    query_turns, key_turns = _turns(cos, sin, query_norm, H), _turns(cos, sin, key_norm, H)
    rows = tl.arange(0, ROWS)
    await_inputs(PDL)

    # Every row has a copy of the key and the value, so that none of them changes its layout.
    query_at = qkv + (head * H.group + tl.minimum(rows, H.group - 1)[:, None]) * H.size
    key_at = qkv + (H.kv_heads * H.group + head + rows[:, None] * 0) * H.size
    q, key = _with_partners(query_at, H), _with_partners(key_at, H)
    value = _by_column(key_at + H.kv_heads * H.size, 0, H.size // 2, H)
    q = _rotated(q, query_turns, query_norm, query_eps, H).to(qkv.dtype.element_ty)
    key = _rotated(key, key_turns, key_norm, key_eps, H)
    writes = (run == 0) & (slot >= 0) & (slot // H.block_size < blocks)
    key = _stored(keys, slot, head, key, writes, H)
    value = _stored(values, slot, head, value, writes, H)
    q, factor = as_operand(q, scale, H)

    own = cap_scores(tl.sum(q.to(tl.float32) * key, 1, keep_dims=True), factor, H)
    own = tl.where(run == 0, tl.reshape(own, [ROWS]), float("-inf"))
    scores = cap_scores(tl.dot(q, tl.trans(k), input_precision="ieee"), factor, H)
    scores = tl.where(live[None, :], scores, float("-inf"))
    top = tl.maximum(tl.max(scores, 1), own) * factor - LIFT
    weights, own = tl.exp2(scores * factor[:, None] - top[:, None]), tl.exp2(own * factor - top)
    mixed = tl.dot(weights.to(H.operand), v, value * own[:, None], input_precision="ieee")
    state = mixed, top, tl.sum(weights, 1) + own
    if start + runs * HELD < cached:
        first, end = run_keys(start + runs * HELD, cached, run, runs, KEYS)
        state = fold_keys(
            state, q, factor, rows * 0 + cached, first, end, batch.tables, keys, values,
            blocks, head, H, KEYS, True,
        )  # fmt: skip
    if sinks is not None:
        state = fold_sinks(state, sinks, rows, head, run == 0, H)
    if count == 1:
        leave_rows(state, values.scale, out, run * 0, rows, rows < H.group, partial, runs, H)
        merge_if_last(out, run * 0, 0, partial, run, runs, H)
