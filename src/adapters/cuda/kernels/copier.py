"""The warp group that feeds Hopper's prefill: it draws the pieces, and fills the rings.

A 16-bit cache is copied as it is. An fp8 one passes through registers and is widened there: keys
to the queries' type, and values to float16, which takes the fewest instructions. As soon as half
of a tile is stored, its registers take the same half of the next, so loads are always in flight.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ...shared.triton.kernels.pdl import await_inputs
from .pieces import first_piece, next_piece, row_places, tile_keys
from .ring import fill, free_tile, hand_over, post
from .tiles import copy_layout, in_use, key_starts, read_table, row_elements

_WORDS = gl.constexpr(gl.pointer_type(gl.int64))
_EIGHT_HALVES = gl.constexpr((gl.int16,) * 8)


@gluon.jit
def _copy_queries(rings, queries, piece, H: gl.constexpr):
    for part in gl.static_range(2):
        at, live = row_places(queries, piece, part, H)
        fill(rings.q[part], piece.taken, at, live)


@gluon.jit
def _in_piece(tile, piece, ROWS: gl.constexpr, LAYOUT: gl.constexpr, H: gl.constexpr):
    if H.window is None:
        live = in_use(tile, None, piece.end, ROWS, LAYOUT)
    else:
        live = in_use(tile, piece.first, piece.end, ROWS, LAYOUT)
    return live


@gluon.jit
def _copy_tile(ring, turn, plane, block, blocks, tile, piece, H: gl.constexpr):
    KEYS: gl.constexpr = ring.tiles.shape[1]
    LAYOUT: gl.constexpr = copy_layout(KEYS, H.size)
    starts = key_starts(block, blocks, tile, plane.strides[0], plane.strides[1], LAYOUT, H)
    at = row_elements(plane.data + piece.head.to(gl.int64) * plane.strides[2], starts, H.size)
    fill(ring, turn, at, _in_piece(tile, piece, KEYS, LAYOUT, H))


@gluon.jit
def _copy_piece(rings, turn, piece, table, queries, keys, values, blocks, H: gl.constexpr):
    KEYS: gl.constexpr = rings.k.tiles.shape[1]
    LAYOUT: gl.constexpr = copy_layout(KEYS, H.size)
    last, oldest = (piece.end - 1) // KEYS * KEYS, piece.first // KEYS * KEYS
    block = read_table(table, last, piece.end, KEYS, LAYOUT, H)
    _copy_tile(rings.k, turn, keys, block, blocks, last, piece, H)
    _copy_queries(rings, queries, piece, H)
    for tile in range(last, oldest - 1, -KEYS):
        older = read_table(table, tile - KEYS, piece.end, KEYS, LAYOUT, H)
        _copy_tile(rings.v, turn, values, block, blocks, tile, piece, H)
        block, turn = older, turn + 1
        if tile > oldest:
            _copy_tile(rings.k, turn, keys, block, blocks, tile - KEYS, piece, H)
    return turn


@gluon.jit
def _blocks_by_half(table, tile, piece, H: gl.constexpr):
    ROWS: gl.constexpr = tile_keys(H.size) // 2
    LAYOUT: gl.constexpr = copy_layout(ROWS, H.size, held=1)
    return (
        read_table(table, tile, piece.end, ROWS, LAYOUT, H),
        read_table(table, tile + ROWS, piece.end, ROWS, LAYOUT, H),
    )


@gluon.jit
def _read_half(plane, block, blocks, tile, piece, HALF: gl.constexpr, H: gl.constexpr):
    """Eight codes to a word. Singly, each would take a register."""
    ROWS: gl.constexpr = tile_keys(H.size) // 2
    LAYOUT: gl.constexpr = copy_layout(ROWS, H.size, held=1)
    words = (plane.data + piece.head.to(gl.int64) * plane.strides[2]).to(_WORDS)
    words += gl.arange(0, H.size // 8, gl.SliceLayout(0, LAYOUT))[None, :]
    tile += HALF * ROWS
    words += key_starts(
        block[HALF], blocks, tile, plane.strides[0] // 8, plane.strides[1] // 8, LAYOUT, H
    )[:, None]
    return gl.load(words, _in_piece(tile, piece, ROWS, LAYOUT, H), 0, cache_modifier=".cg")


@gluon.constexpr_function
def _widening(stored, wide):
    """PTX from a word of codes to eight numbers. Each fits a bfloat16, the top half of a float."""
    name = "e5m2" if stored == gl.float8e5 else "e4m3"
    lines = [".reg .b16 c<4>, a, b; .reg .b32 pair, x, y;", "mov.b64 {c0, c1, c2, c3}, $8;"]
    for n in range(4):
        lines.append(f"cvt.rn.f16x2.{name}x2 pair, c{n};")
        if wide == gl.bfloat16:
            lines.append("mov.b32 {a, b}, pair; cvt.f32.f16 x, a; cvt.f32.f16 y, b;")
            lines.append("prmt.b32 pair, x, y, 0x7632;")
        lines.append(f"mov.b32 {{${2 * n}, ${2 * n + 1}}}, pair;")
    return "{" + "\n".join(lines) + "}"


@gluon.jit
def _widened(words, STORED: gl.constexpr, WIDE: gl.constexpr):
    n = gl.inline_asm_elementwise(
        _widening(STORED, WIDE), "=h,=h,=h,=h,=h,=h,=h,=h,l", [words], _EIGHT_HALVES, True, 1
    )
    even = gl.join(gl.join(n[0], n[4]), gl.join(n[2], n[6]))
    odd = gl.join(gl.join(n[1], n[5]), gl.join(n[3], n[7]))
    numbers = gl.reshape(gl.join(even, odd), [words.shape[0], 8 * words.shape[1]])
    return numbers.to(WIDE, bitcast=True)


@gluon.jit
def _widen_tile(ring, turn, low, high, plane, block, blocks, tile, piece, H: gl.constexpr):
    """Stores two halves, and gives those of `tile` in `plane`."""
    ROWS: gl.constexpr = low.shape[0]
    STORED: gl.constexpr = plane.data.dtype.element_ty
    room = free_tile(ring, turn)
    room.slice(0, ROWS).store(_widened(low, STORED, room.dtype))
    low = _read_half(plane, block, blocks, tile, piece, 0, H)
    room.slice(ROWS, ROWS).store(_widened(high, STORED, room.dtype))
    high = _read_half(plane, block, blocks, tile, piece, 1, H)
    hand_over(ring, turn)
    return low, high


@gluon.jit
def _widen_piece(rings, turn, piece, table, queries, keys, values, blocks, H: gl.constexpr):
    KEYS: gl.constexpr = tile_keys(H.size)
    last, oldest = (piece.end - 1) // KEYS * KEYS, piece.first // KEYS * KEYS
    block = _blocks_by_half(table, last, piece, H)
    low = _read_half(keys, block, blocks, last, piece, 0, H)
    high = _read_half(keys, block, blocks, last, piece, 1, H)
    _copy_queries(rings, queries, piece, H)
    for tile in range(last, oldest - 1, -KEYS):
        before = gl.maximum(tile - KEYS, 0)
        older = _blocks_by_half(table, before, piece, H)
        low, high = _widen_tile(rings.k, turn, low, high, values, block, blocks, tile, piece, H)
        low, high = _widen_tile(rings.v, turn, low, high, keys, older, blocks, before, piece, H)
        block, turn = older, turn + 1
    return turn


@gluon.jit
def copy_pieces(
    step,
    rings,
    tickets,
    queries,
    keys,
    values,
    table_stride,
    blocks,
    H: gl.constexpr,
    PDL: gl.constexpr,
):
    turn, ticket = 0, 0
    piece = first_piece(step, H)
    await_inputs(PDL)  # the other groups do nothing before this one's first tile
    while piece.sequence < step.sequences:
        table = step.batch.tables + piece.sequence.to(gl.int64) * table_stride
        if H.fp8:
            turn = _widen_piece(rings, turn, piece, table, queries, keys, values, blocks, H)
        else:
            turn = _copy_piece(rings, turn, piece, table, queries, keys, values, blocks, H)
        ticket = gl.atomic_add(tickets, 1, sem="relaxed")
        post(rings.tickets, piece.taken, ticket)
        piece = next_piece(step, piece, ticket, H)
    # Each piece ends by drawing a ticket, so this was the last, and the next launch starts at 0.
    if (piece.taken > 0) & (ticket == piece.before * H.kv_heads - 1):
        gl.store(tickets, 0)
