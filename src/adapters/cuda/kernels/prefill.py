"""Causal paged attention on Hopper, for the sequences with more than one query.

Rows are as in the portable kernel. Each processor has one program, which draws piece after piece
from a counter. In it, one warp group only copies queries, keys and values into shared memory, and
two others take half of the rows each. They take turns at the tensor cores, and each works out one
tile's softmax while the tile before is still being mixed.

Keys go from the latest to the oldest, so that only a piece's first tiles need a mask, and with a
window its last. A window is too long to end in a tile that the diagonal cuts.
"""

from collections import namedtuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from ...shared.triton.kernels.softmax import (
    LIFT,
    LOWEST,
    fold_sinks,
    oldest_key,
    row_offsets,
)
from ...shared.triton.kernels.split_kv import fill_slot
from .copier import copy_pieces
from .pieces import (
    HALF,
    ROWS,
    first_piece,
    last_position,
    new_step,
    next_piece,
    row_places,
    tile_keys,
)
from .ring import (
    collect,
    new_mailbox,
    new_ring,
    pass_turn,
    release,
    take,
    take_turn,
    tile_at,
)

# There is a ring of queries for each half.
_Rings = namedtuple("_Rings", "q k v tickets")
_Results = namedtuple("_Results", "out scale sinks slots pieces")


@gluon.constexpr_function
def _matmul_layout(columns):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def _start_scores(q, k):
    KEYS: gl.constexpr = k.shape[0]
    unused = gl.zeros([HALF, KEYS], gl.float32, _matmul_layout(KEYS))
    return hopper.warpgroup_mma(q, k.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.constexpr_function
def _registers(size, fp8):
    """Of a thread that attends. Two of those leave the rest of 504 to one that copies."""
    return {(128, True): 208, (256, False): 224}.get((size, fp8), 216)


@gluon.jit
def _softmax(scores, top, total, scale, reach, EDGE: gl.constexpr, H: gl.constexpr):
    """`reach` is each row's last key, counted from the tile's first. EDGE may cut the tile."""
    seen = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    if EDGE == "diagonal" or EDGE == "either":
        scores = gl.where(seen <= reach[:, None], scores, float("-inf"))
    if H.window is not None and (EDGE == "window" or EDGE == "either"):
        scores = gl.where(seen > reach[:, None] - H.window, scores, float("-inf"))
    highest = gl.maximum(top, gl.max(scores, 1) * scale - LIFT)
    weights, decay = gl.exp2(scores * scale - highest[:, None]), gl.exp2(top - highest)
    return weights, decay, highest, total * decay + gl.sum(weights, 1)


@gluon.jit
def _as_operand(weights, H: gl.constexpr):
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, _matmul_layout(H.size), 2)
    return gl.convert_layout(weights.to(H.operand), LAYOUT, True)


@gluon.jit
def _by_row(column, H: gl.constexpr):
    return gl.convert_layout(column, gl.SliceLayout(1, _matmul_layout(H.size)), True)


@gluon.jit
def _advance(
    state, rings, q, scale, reach, EDGE: gl.constexpr, PART: gl.constexpr, H: gl.constexpr
):
    """Scores the next tile, and mixes the values of the one before."""
    used, mixed, weights, top, total = state
    weights = _as_operand(weights, H)
    k = take(rings.k, used + 1)
    take_turn(PART)
    scores = _start_scores(q, k)
    mixed = hopper.warpgroup_mma(weights, tile_at(rings.v, used), mixed, is_async=True)
    pass_turn(PART)
    scores = hopper.warpgroup_mma_wait(1, deps=[scores])
    release(rings.k, used + 1)
    following, decay, top, total = _softmax(scores, top, total, scale, reach, EDGE, H)
    # A wait here also stops the assembler from putting the softmax after the product's end.
    take(rings.v, used + 1)
    mixed, weights, following = hopper.warpgroup_mma_wait(0, deps=[mixed, weights, following])
    release(rings.v, used)
    return used + 1, mixed * _by_row(decay, H)[:, None], following, top, total


@gluon.jit
def _leave(state, piece, results, PART: gl.constexpr, H: gl.constexpr):
    LAYOUT: gl.constexpr = _matmul_layout(H.size)
    own = PART * HALF + gl.arange(0, HALF, gl.SliceLayout(1, LAYOUT))
    out, rows = results.out, piece.first_row + own
    if results.sinks is not None:
        state = fold_sinks(state, results.sinks, rows, piece.head, piece.run == 0, H)
    mixed, top, total = state
    total = gl.maximum(total, 1e-30)  # a row may see none of a run's keys
    mixed *= (results.scale / total)[:, None]
    if results.slots is None or piece.runs == 1:
        at, live = row_places(out, piece, PART, H)
        gl.store(at, gl.convert_layout(mixed.to(out.data.dtype.element_ty), at.type.layout), live)
    else:
        dims = gl.arange(0, H.size, gl.SliceLayout(0, LAYOUT))
        fill_slot(
            results.slots, piece.head * results.pieces + piece.slot, piece.run, piece.runs, mixed,
            top + gl.log2(total), row_offsets(out, piece.start, rows, piece.head, H),
            rows < piece.count * H.group, own, dims, ROWS,
        )  # fmt: skip


@gluon.jit
def _attend(step, rings, scale, results, PART: gl.constexpr, H: gl.constexpr):
    KEYS: gl.constexpr = rings.k.tiles.shape[1]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, _matmul_layout(KEYS))
    SIZE: gl.constexpr = H.size
    used = 0
    if PART == 1:
        pass_turn(PART)
    piece = first_piece(step, H)
    while piece.sequence < step.sequences:
        cached = piece.length - piece.count
        rows = piece.first_row + PART * HALF + gl.arange(0, HALF, BY_ROW)
        positions = gl.minimum(cached + rows // H.group, piece.length - 1)
        oldest, last = piece.first // KEYS, (piece.end - 1) // KEYS
        clear = gl.minimum((cached + piece.first_row // H.group + 1) // KEYS, last)
        clear = gl.maximum(clear, oldest)

        q = take(rings.q[PART], piece.taken)
        scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(q, take(rings.k, used))])
        release(rings.k, used)
        top = gl.full([HALF], LOWEST, gl.float32, BY_ROW)
        weights, _, top, total = _softmax(
            scores, top, 0.0, scale, positions - last * KEYS, "either", H
        )
        take(rings.v, used)
        mixed = gl.zeros([HALF, SIZE], gl.float32, _matmul_layout(SIZE))
        state = (used, mixed, weights, top, total)
        for tile in range(last - 1, clear - 1, -1):
            state = _advance(state, rings, q, scale, positions - tile * KEYS, "diagonal", PART, H)
        # Every row sees all of the tiles from `inside` up to `clear`.
        latest = last_position(piece.count, piece.length, piece.first_row, H)
        inside = gl.minimum(gl.maximum(gl.cdiv(oldest_key(latest, H), KEYS), oldest), clear)
        for _tile in range(inside, clear):
            state = _advance(state, rings, q, scale, None, None, PART, H)
        if H.window is not None:
            for tile in range(inside - 1, oldest - 1, -1):
                state = _advance(state, rings, q, scale, positions - tile * KEYS, "window", PART, H)
        release(rings.q[PART], piece.taken)

        used, mixed, weights, top, total = state
        weights = _as_operand(weights, H)
        mixed = hopper.warpgroup_mma(weights, tile_at(rings.v, used), mixed, is_async=True)
        mixed, weights = hopper.warpgroup_mma_wait(0, deps=[mixed, weights])
        release(rings.v, used)
        _leave((mixed, _by_row(top, H), _by_row(total, H)), piece, results, PART, H)
        used += 1
        piece = next_piece(step, piece, collect(rings.tickets, piece.taken), H)


@gluon.jit(do_not_specialize=["tokens", "sequences", "table_stride", "columns", "blocks", "pieces"])
def prefill(
    tokens, sequences, queries, out, batch, table_stride, columns, keys, values, blocks, scale,
    sinks, tickets, slots, pieces,
    H: gl.constexpr, SEQUENCES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    KEYS: gl.constexpr = tile_keys(H.size)
    DTYPE: gl.constexpr = queries.data.dtype.element_ty
    REGISTERS: gl.constexpr = _registers(H.size, H.fp8)
    rings = _Rings(
        (new_ring(1, HALF, H.size, DTYPE, 1), new_ring(1, HALF, H.size, DTYPE, 1)),
        new_ring(2, KEYS, H.size, DTYPE, 2, H.fp8),
        new_ring(2, KEYS, H.size, H.operand, 2, H.fp8),
        new_mailbox(2),
    )
    step = new_step(batch, sequences, tokens, columns, pieces, SEQUENCES, H)
    results = _Results(out, values.scale, sinks, slots, pieces)
    gl.warp_specialize(
        [
            (_attend, (step, rings, scale, results, gl.constexpr(0), H)),
            (_attend, (step, rings, scale, results, gl.constexpr(1), H)),
            (
                copy_pieces,
                (step, rings, tickets, queries, keys, values, table_stride, blocks, H, PDL),
            ),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[REGISTERS, 504 - 2 * REGISTERS],
    )
