"""Causal paged attention on Hopper, for the sequences with more than one query.

Rows are as in the portable kernel. Each processor has one program, which draws piece after piece
from a counter. In it, one warp group only copies queries, keys and values into shared memory, and
two others take half of the rows each. They take turns at the tensor cores, and each works out one
tile's softmax while the tile before is still being mixed.

Keys go from the latest to the oldest, so that only a piece's first tiles need a mask, and with a
window its last.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...shared.triton.kernels.cache import place
from ...shared.triton.kernels.pdl import await_inputs
from ...shared.triton.kernels.softmax import LIFT, LOWEST, oldest_key
from .pieces import ROWS, Step, first_key, first_piece, next_piece
from .ring import (
    collect,
    fill,
    new_mailbox,
    new_ring,
    pass_turn,
    post,
    release,
    take,
    take_turn,
    tile_at,
)

KEYS = gl.constexpr(128)
_HALF = gl.constexpr(ROWS.value // 2)
# A ring of queries for each half. In `cache`, each tile of keys is followed by its values.
_Rings = namedtuple("_Rings", "queries cache tickets")


@gluon.constexpr_function
def _copy_layout(rows, size):
    """A thread moves 16 bytes of each of several consecutive rows."""
    across = size // 8
    return gl.BlockedLayout([rows * across // 128, 8], [32 // across, across], [4, 1], [1, 0])


@gluon.constexpr_function
def _matmul_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _row_places(matrix, piece, PART: gl.constexpr, H: gl.constexpr):
    LAYOUT: gl.constexpr = _copy_layout(_HALF, H.size)
    rows = piece.first_row + PART * _HALF + gl.arange(0, _HALF, gl.SliceLayout(1, LAYOUT))
    tokens = (piece.start + rows // H.group).to(gl.int64)
    heads = piece.head * H.group + rows % H.group
    firsts = matrix.data + tokens * matrix.stride + heads * H.size
    dims = gl.arange(0, H.size, gl.SliceLayout(0, LAYOUT))
    return firsts[:, None] + dims[None, :], (rows < piece.count * H.group)[:, None]


@gluon.jit
def _copy_tile(ring, turn, plane, block, offset, head, live, H: gl.constexpr):
    """Unused slots may hold NaN, so zeros are written in their place."""
    LAYOUT: gl.constexpr = _copy_layout(KEYS, H.size)
    STRETCH: gl.constexpr = KEYS // block.shape[0]
    inside = gl.arange(0, STRETCH, gl.SliceLayout(0, block.type.layout.parent)) * plane.strides[1]
    places = place(plane.strides, block, offset, head)[:, None] + inside[None, :]
    places = gl.convert_layout(gl.reshape(places, [KEYS]), gl.SliceLayout(1, LAYOUT), True)
    dims = gl.arange(0, H.size, gl.SliceLayout(0, LAYOUT))
    at = plane.data + gl.multiple_of(places, 8)[:, None] + dims[None, :]
    fill(ring, turn, at, live[:, None])


@gluon.jit
def _copy(step, rings, tickets, queries, keys, values, table_stride, blocks, H: gl.constexpr):
    LAYOUT: gl.constexpr = _copy_layout(KEYS, H.size)
    STRETCH: gl.constexpr = LAYOUT.size_per_thread[0]
    BY_STRETCH: gl.constexpr = gl.BlockedLayout(
        [1, STRETCH], LAYOUT.threads_per_warp, [4, 1], [1, 0]
    )
    stretches = gl.arange(0, KEYS // STRETCH, gl.SliceLayout(1, BY_STRETCH)) * STRETCH
    copied, ticket = 0, 0
    piece = first_piece(step, H)
    while piece.sequence < step.sequences:
        head, end = piece.head, piece.end
        table = step.batch.tables + piece.sequence.to(gl.int64) * table_stride
        last = (end - 1) // KEYS * KEYS
        first = first_key(piece, H)
        for tile in range(last, first // KEYS * KEYS - 1, -KEYS):
            starts = (tile + stretches).to(gl.uint32)
            block = gl.load(table + starts // H.block_size, starts < end.to(gl.uint32), 0)
            block = gl.minimum(block.to(gl.uint32), blocks.to(gl.uint32) - 1)
            offset = (starts % H.block_size).to(gl.int32)
            seen = gl.arange(0, KEYS, gl.SliceLayout(1, LAYOUT))
            live = seen < end - tile
            if H.window is not None:
                live &= seen >= first - tile
            _copy_tile(rings.cache, copied, keys, block, offset, head, live, H)
            if tile == last:
                for part in gl.static_range(2):
                    at, rows = _row_places(queries, piece, part, H)
                    fill(rings.queries[part], piece.taken, at, rows)
            _copy_tile(rings.cache, copied + 1, values, block, offset, head, live, H)
            copied += 2
        ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        post(rings.tickets, piece.taken, ticket)
        piece = next_piece(step, piece, ticket, H)
    # Each piece ends by drawing a ticket, so this was the last, and the next launch starts at 0.
    if (piece.taken > 0) & (ticket == piece.before * H.kv_heads - 1):
        gl.store(tickets, 0)


@gluon.jit
def _start_scores(q, k):
    unused = gl.zeros([_HALF, KEYS], gl.float32, _matmul_layout(KEYS))
    return hopper.warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _softmax(scores, top, total, scale, reach, H: gl.constexpr):
    """`reach` is each row's last key, counted from the tile's first, or None for all."""
    if reach is not None:
        seen = gl.arange(0, KEYS, gl.SliceLayout(0, _matmul_layout(KEYS)))
        visible = seen[None, :] <= reach[:, None]
        if H.window is not None:
            visible &= seen[None, :] > reach[:, None] - H.window
        scores = gl.where(visible, scores, float("-inf"))
    highest = gl.maximum(top, gl.max(scores, 1) * scale - LIFT)
    weights, decay = gl.exp2(scores * scale - highest[:, None]), gl.exp2(top - highest)
    return weights, decay, highest, total * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights, H: gl.constexpr):
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _matmul_layout(H.size), 2)
    return gl.convert_layout(weights.to(H.operand), LAYOUT, True)


@gluon.jit
def _by_row(column, H: gl.constexpr):
    return gl.convert_layout(column, gl.SliceLayout(1, _matmul_layout(H.size)), True)[:, None]


@gluon.jit
def _advance(state, ring, q, scale, reach, PART: gl.constexpr, H: gl.constexpr):
    """Scores the next tile, and mixes the values of the one before."""
    used, mixed, weights, top, total = state
    weights = _as_operand(weights, H)
    k = take(ring, used + 2)
    take_turn(PART)
    scores = _start_scores(q, k)
    mixed = hopper.warpgroup_mma(weights, tile_at(ring, used + 1), mixed, is_async=True)
    pass_turn(PART)
    scores = hopper.warpgroup_mma_wait(1, deps=[scores])
    release(ring, used + 2)
    following, decay, top, total = _softmax(scores, top, total, scale, reach, H)
    # A wait here also stops the assembler from putting the softmax after the product's end.
    take(ring, used + 3)
    mixed, weights, following = hopper.warpgroup_mma_wait(0, deps=[mixed, weights, following])
    release(ring, used + 1)
    return used + 2, mixed * _by_row(decay, H), following, top, total


@gluon.jit
def _attend(step, rings, out, scale, PART: gl.constexpr, H: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _matmul_layout(KEYS))
    SIZE: gl.constexpr = H.size
    ring, used = rings.cache, 0
    if PART == 1:
        pass_turn(PART)
    piece = first_piece(step, H)
    while piece.sequence < step.sequences:
        cached = piece.length - piece.count
        rows = piece.first_row + PART * _HALF + gl.arange(0, _HALF, BY_ROW)
        positions = gl.minimum(cached + rows // H.group, piece.length - 1)
        last = (piece.end - 1) // KEYS
        clear = gl.minimum((cached + piece.first_row // H.group + 1) // KEYS, last)

        q = take(rings.queries[PART], piece.taken)
        scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(q, take(ring, used))])
        release(ring, used)
        top = gl.full([_HALF], LOWEST, gl.float32, BY_ROW)
        weights, _, top, total = _softmax(scores, top, 0.0, scale, positions - last * KEYS, H)
        take(ring, used + 1)
        mixed = gl.zeros([_HALF, SIZE], gl.float32, _matmul_layout(SIZE))
        state = (used, mixed, weights, top, total)
        for tile in range(last - 1, clear - 1, -1):
            state = _advance(state, ring, q, scale, positions - tile * KEYS, PART, H)
        # Every row sees all of the tiles from `inside` up to `clear`.
        inside = gl.minimum(gl.cdiv(oldest_key(piece.end - 1, H), KEYS), clear)
        for _tile in range(inside, clear):
            state = _advance(state, ring, q, scale, None, PART, H)
        if H.window is not None:
            for tile in range(inside - 1, first_key(piece, H) // KEYS - 1, -1):
                state = _advance(state, ring, q, scale, positions - tile * KEYS, PART, H)
        release(rings.queries[PART], piece.taken)

        used, mixed, weights, top, total = state
        weights = _as_operand(weights, H)
        mixed = hopper.warpgroup_mma(weights, tile_at(ring, used + 1), mixed, is_async=True)
        mixed, weights = hopper.warpgroup_mma_wait(0, deps=[mixed, weights])
        release(ring, used + 1)
        at, live = _row_places(out, piece, PART, H)
        result = (mixed * _by_row(1 / total, H)).to(out.data.dtype.element_ty)
        gl.store(at, gl.convert_layout(result, at.type.layout), live)
        used += 2
        piece = next_piece(step, piece, collect(rings.tickets, piece.taken), H)


@gluon.jit(do_not_specialize=["tokens", "sequences", "table_stride", "columns", "blocks"])
def prefill(
    tokens, sequences, queries, out, batch, table_stride, columns, keys, values, blocks, scale,
    tickets, H: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    halves = new_ring(1, _HALF, H.size, H.operand, 1), new_ring(1, _HALF, H.size, H.operand, 1)
    rings = _Rings(halves, new_ring(4, KEYS, H.size, H.operand, 2), new_mailbox(2))
    await_inputs(PDL)
    step = Step(batch, sequences, tokens, columns)
    gl.warp_specialize(
        [
            (_attend, (step, rings, out, scale, gl.constexpr(0), H)),
            (_attend, (step, rings, out, scale, gl.constexpr(1), H)),
            (_copy, (step, rings, tickets, queries, keys, values, table_stride, blocks, H)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[216, 72],
    )
