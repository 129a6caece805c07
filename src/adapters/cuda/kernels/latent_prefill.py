"""Latent attention on Hopper, with the pieces and the arguments of the portable `prefill`.

A tile's sums, 64 rows of 512, take the registers of two warp groups. Left to itself, the compiler
has both work out every score. Here each takes half of a tile's keys, the weights meet in shared
memory, and each then mixes half of the columns. The next tile of latents arrives meanwhile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...shared.triton.kernels.mla.attention import (
    claim_piece,
    leave_piece,
    piece_rows,
    query_places,
)
from ...shared.triton.kernels.pdl import await_inputs
from ...shared.triton.kernels.softmax import LIFT, LOWEST
from .ring import group_barrier, new_tiles, start_copy
from .tiles import copy_layout, in_use, key_starts, read_table, row_elements

_WARPS = gl.constexpr(8)
# Copies and products take turns by so many columns, since each holds up the warps that issue it.
_SPAN = gl.constexpr(128)


@gluon.constexpr_function
def _halved(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 2], [16, columns // 2, 16])


@gluon.jit
def _copy_queries(room, given, piece, PART: gl.constexpr, H: gl.constexpr):
    LAYOUT: gl.constexpr = copy_layout(room.shape[0], room.shape[1], _WARPS)
    rows = gl.arange(0, room.shape[0], gl.SliceLayout(1, LAYOUT))
    token, heads, live, _ = piece_rows(piece, rows, H)
    columns = gl.arange(0, room.shape[1], gl.SliceLayout(0, LAYOUT))
    firsts = query_places(given, token, heads, H)[PART]
    start_copy(room, firsts[:, None] + columns[None, :], live[:, None])


@gluon.jit
def _find(table, tile, end, H: gl.constexpr, T: gl.constexpr):
    """The blocks for the latents, and again as the threads that copy the rotary keys hold them."""
    return (
        read_table(table, tile, end, T.keys, copy_layout(T.keys, _SPAN, _WARPS), H),
        read_table(table, tile, end, T.keys, copy_layout(T.keys, H.rotary_size, _WARPS), H),
    )


@gluon.jit
def _copy_keys(room, plane, column, block, blocks, tile, end, H: gl.constexpr):
    KEYS: gl.constexpr = room.shape[0]
    LAYOUT: gl.constexpr = copy_layout(KEYS, room.shape[1], _WARPS)
    starts = key_starts(block, blocks, tile, plane.block_stride, plane.token_stride, LAYOUT, H)
    at = row_elements(plane.data, starts, room.shape[1]) + column
    start_copy(room, at, in_use(tile, None, end, KEYS, LAYOUT))


@gluon.jit(do_not_specialize=["tokens", "sequences", "table_stride", "columns", "blocks", "pieces"])
def prefill(
    tokens, sequences, given, latents, rotaries, batch, table_stride, columns, blocks,
    slots, pieces, H: gl.constexpr, T: gl.constexpr, SEQUENCES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    ROWS: gl.constexpr = T.rows
    KEYS: gl.constexpr = T.keys
    SIZE: gl.constexpr = H.latent_size
    DTYPE: gl.constexpr = given.absorbed.dtype.element_ty
    SCORES: gl.constexpr = _halved(KEYS)
    SUMS: gl.constexpr = _halved(SIZE)
    each = gl.arange(0, SEQUENCES, gl.BlockedLayout([1], [32], [_WARPS], [0]))
    piece = claim_piece(each, batch, sequences, tokens, columns, pieces, H, T)
    await_inputs(PDL)
    if piece.runs == 0:
        return
    table, first, end = (
        batch.tables + piece.sequence.to(gl.int64) * table_stride,
        piece.first,
        piece.end,
    )
    q = new_tiles(1, ROWS, SIZE, DTYPE).index(0)
    q_rotary = new_tiles(1, ROWS, H.rotary_size, DTYPE).index(0)
    k, k_rotary = new_tiles(2, KEYS, SIZE, DTYPE), new_tiles(2, KEYS, H.rotary_size, DTYPE)
    shared_weights = new_tiles(1, ROWS, KEYS, DTYPE).index(0)
    block, rotary_block = _find(table, first, end, H, T)
    _copy_queries(q, given, piece, 0, H)
    _copy_queries(q_rotary, given, piece, 1, H)
    for column in gl.static_range(0, SIZE, _SPAN):
        _copy_keys(
            k.index(0).slice(column, _SPAN, 1), latents, column, block, blocks, first, end, H
        )
    _copy_keys(k_rotary.index(0), rotaries, 0, rotary_block, blocks, first, end, H)
    async_copy.commit_group()
    block, rotary_block = _find(table, first + KEYS, end, H, T)

    positions = piece_rows(piece, gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)), H)[3]
    seen = gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    top = gl.full([ROWS], LOWEST, gl.float32, gl.SliceLayout(1, SCORES))
    totals = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    mixed, now = gl.zeros([ROWS, SIZE], gl.float32, SUMS), 0
    for tile in range(first, end, KEYS):
        later = tile + KEYS
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        group_barrier()
        unused = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        rotary = k_rotary.index(now).permute((1, 0))
        scores = hopper.warpgroup_mma(q_rotary, rotary, unused, use_acc=False, is_async=True)
        _copy_keys(k_rotary.index(now ^ 1), rotaries, 0, rotary_block, blocks, later, end, H)
        for column in gl.static_range(0, SIZE, _SPAN):
            room = k.index(now ^ 1).slice(column, _SPAN, 1)
            _copy_keys(room, latents, column, block, blocks, later, end, H)
            latent = k.index(now).slice(column, _SPAN, 1).permute((1, 0))
            scores = hopper.warpgroup_mma(q.slice(column, _SPAN, 1), latent, scores, is_async=True)
        async_copy.commit_group()
        block, rotary_block = _find(table, later + KEYS, end, H, T)
        scores = hopper.warpgroup_mma_wait(0, deps=[scores]) * given.score_scale
        scores = gl.where(seen[None, :] <= (positions - tile)[:, None], scores, float("-inf"))
        highest = gl.maximum(top, gl.max(scores, 1) - LIFT)
        weights, decay = gl.exp2(scores - highest[:, None]), gl.exp2(top - highest)
        shared_weights.store(weights.to(DTYPE))
        top, totals = highest, totals * decay[:, None] + weights
        mixed *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS), True)[:, None]
        operand = shared_weights.load(gl.DotOperandLayout(0, SUMS, 2))
        mixed = hopper.warpgroup_mma(operand, k.index(now), mixed)
        now ^= 1
    async_copy.wait_group(0)
    group_barrier()  # the last copies have landed before anything else takes their memory

    total = gl.convert_layout(gl.maximum(gl.sum(totals, 1), 1.0), gl.SliceLayout(1, SUMS), True)
    score = gl.convert_layout(top, gl.SliceLayout(1, SUMS), True) + gl.log2(total)
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, SUMS))
    dims = gl.arange(0, SIZE, gl.SliceLayout(0, SUMS))
    leave_piece(given, slots, piece, mixed * (1 / total)[:, None], score, rows, dims, H)
