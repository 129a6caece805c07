"""Latent attention, with the expansion absorbed into the queries and taken out of the results.

`absorbed` is [tokens * heads, latent size]. `project` fills it from the queries, attention puts
each row's mix of latents in that row's place, and `project` turns those into values. All heads
share each key, so a tile's rows are heads, and a tile of latents is loaded once for both products.

`decode` is bound by memory. The keys of all sequences are cut into about `pieces` equal runs, and
`merge` joins a token's runs in a launch of its own: a run's result is too wide for one program to
read hundreds. `gather` does the same over each token's selected slots. `prefill` takes ROWS
(token, head) pairs of one sequence, latest first because those see the most keys. If a sequence
has only a few such tiles and a long context, it takes one run of their keys, by split-KV.

With T.turned both products are transposed. Keys and latent columns are then the long side of the
result, which suits tensor cores that take 64 rows when there are only 16 heads.
"""

from collections import namedtuple

import triton
import triton.language as tl

from ..pdl import await_inputs, let_next_start
from ..rows import row_at
from ..softmax import LIFT, LOWEST, claim, ranges, run_length
from ..split_kv import claim_run, count_runs, joined, leave_run, run_keys, splits_keys
from .cache import find_keys, read_keys, read_rows

_UNSPECIALISED = ["tokens", "sequences", "table_stride", "columns", "blocks"]
_Piece = namedtuple("_Piece", "sequence start count length first_row first end slot run runs")


@triton.jit
def _dot(a, b, sums, T: tl.constexpr):
    """`a @ b + sums`. With T.turned, `a` and `sums` are transposed and so is the result."""
    if T.turned:
        result = tl.dot(tl.trans(b), a, sums, input_precision="ieee")
    else:
        result = tl.dot(a, b, sums, input_precision="ieee")
    return result


@triton.jit
def _scores(q, keys, sums, T: tl.constexpr):
    if T.turned:
        result = tl.dot(keys, tl.trans(q), sums, input_precision="ieee")
    else:
        result = tl.dot(q, tl.trans(keys), sums, input_precision="ieee")
    return result


@triton.jit
def _tile(
    plane, table, first, end, blocks, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    H: tl.constexpr, KEYS: tl.constexpr, SELECTED: tl.constexpr,
):  # fmt: skip
    """`table` lists blocks, or slots if SELECTED."""
    seen = first + tl.arange(0, KEYS)
    if SELECTED:
        slot = tl.load(table + seen, seen < end, 0).to(tl.uint32)
        block = tl.minimum(slot // H.block_size, blocks.to(tl.uint32) - 1)
        offset = slot % H.block_size
    else:
        block, offset = find_keys(table, first, end, blocks, H, KEYS)
    return read_keys(plane, block, offset, seen < end, SIZE, WIDTH)


@triton.jit
def _absorbed_row(token, heads, H: tl.constexpr):
    return (token.to(tl.int64) * H.heads + heads) * H.latent_size


@triton.jit
def query_places(given, token, heads, H: tl.constexpr):
    """Where each row's absorbed part starts, and its rotary part."""
    rotary = row_at(given.queries, token) + heads * (H.key_size + H.rotary_size) + H.key_size
    return given.absorbed + _absorbed_row(token, heads, H), rotary


@triton.jit
def _attend(
    given, latents, rotaries, token, heads, live, positions, first, end, table, blocks,
    H: tl.constexpr, T: tl.constexpr, SELECTED: tl.constexpr,
):  # fmt: skip
    """Each row's mix of the keys from `first` to `end`, and the logarithm of its weight.

    With no `positions`, every row sees every key.
    """
    ROWS: tl.constexpr = T.rows
    KEYS: tl.constexpr = T.keys
    WIDTH: tl.constexpr = H.latent_width
    ALONG: tl.constexpr = 0 if T.turned else 1
    at, rotary_at = query_places(given, token, heads, H)
    q = read_rows(at, live, H.latent_size, WIDTH)
    q_rotary = read_rows(rotary_at, live, H.rotary_size, H.rotary_width)

    mixed = tl.zeros([WIDTH if T.turned else ROWS, ROWS if T.turned else WIDTH], tl.float32)
    top, total = tl.full([ROWS], LOWEST, tl.float32), tl.zeros([ROWS], tl.float32)
    # The compiler neither pipelines 8-bit latents nor converts them only once, so the loop does.
    AHEAD: tl.constexpr = H.fp8 and T.stages > 1
    if AHEAD:
        latent = _tile(latents, table, first, end, blocks, H.latent_size, WIDTH, H, KEYS, SELECTED)
        latent = latent.to(q.dtype)
    for tile in range(first, end, KEYS):
        seen, wanted = tile + tl.arange(0, KEYS), tile + KEYS if AHEAD else tile
        rotary = _tile(
            rotaries, table, tile, end, blocks, H.rotary_size, H.rotary_width, H, KEYS, SELECTED
        )
        read = _tile(latents, table, wanted, end, blocks, H.latent_size, WIDTH, H, KEYS, SELECTED)
        if not AHEAD:
            latent = read.to(q.dtype)
        scores = _scores(q, latent, _scores(q_rotary, rotary.to(q.dtype), None, T), T)
        if positions is None:
            visible = tl.expand_dims(seen < end, 1 - ALONG)
        else:
            visible = tl.expand_dims(seen, 1 - ALONG) <= tl.expand_dims(positions, ALONG)
        scores = tl.where(visible, scores * given.score_scale, float("-inf"))
        highest = tl.maximum(top, tl.max(scores, ALONG) - LIFT)
        weights, decay = tl.exp2(scores - tl.expand_dims(highest, ALONG)), tl.exp2(top - highest)
        top, total = highest, total * decay + tl.sum(weights, ALONG)
        mixed = _dot(weights.to(q.dtype), latent, mixed * tl.expand_dims(decay, ALONG), T)
        if AHEAD:
            latent = read.to(q.dtype)
    total = tl.maximum(total, 1.0)  # it is 0 if there were no keys, and else at least 2^14
    mixed *= tl.expand_dims(given.value_scale / total, ALONG)
    if T.turned:
        mixed = tl.trans(mixed)
    return mixed, top + tl.log2(total)


@triton.jit
def _put(data, item, heads, live, mixed, H: tl.constexpr):
    columns = tl.arange(0, H.latent_width)[None, :]
    firsts = data + _absorbed_row(item, heads, H)
    tl.store(firsts[:, None] + columns, mixed, live[:, None] & (columns < H.latent_size))


@triton.jit
def _put_run(absorbed, token, partial, place, runs, heads, mixed, score, H: tl.constexpr):
    if runs == 1:
        _put(absorbed, token, heads, heads < H.heads, mixed, H)
    else:
        _put(partial.data, place, heads, heads < H.heads, mixed, H)
        tl.store(partial.scores + place * H.heads + heads, score, heads < H.heads)


@triton.jit
def claim_piece(each, batch, sequences, tokens, columns, pieces, H: tl.constexpr, T: tl.constexpr):
    """This program's tile of a sequence with more than one query, and its run of keys."""
    _, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    tiles = tl.where(counts > 1, tl.cdiv(counts * H.heads, T.rows), 0)
    split = splits_keys(counts * H.heads, lengths - counts, H.split_rows)
    splits = count_runs(tl.where(split, tiles, 0), lengths - counts, pieces)
    sequence, tile, run, runs, slot = claim_run(each, tiles, splits, tl.program_id(0))
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    end = tl.minimum(length - count + ((tile + 1) * T.rows - 1) // H.heads + 1, length)
    first, end = run_keys(0, end, run, tl.maximum(runs, 1), T.keys)
    return _Piece(sequence, start, count, length, tile * T.rows, first, end, slot, run, runs)


@triton.jit
def piece_rows(piece, rows, H: tl.constexpr):
    """Each one's token and head, whether it exists, and its position."""
    rows += piece.first_row
    positions = tl.minimum(piece.length - piece.count + rows // H.heads, piece.length - 1)
    return piece.start + rows // H.heads, rows % H.heads, rows < piece.count * H.heads, positions


@triton.jit
def leave_piece(given, slots, piece, mixed, score, rows, columns, H: tl.constexpr):
    token, heads, live, _ = piece_rows(piece, rows, H)
    leave_run(
        slots, piece.slot, piece.run, piece.runs, mixed, score, given.absorbed,
        _absorbed_row(token, heads, H), live, rows, columns, H.latent_size,
    )  # fmt: skip


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "pieces"])
def prefill(
    tokens, sequences, given, latents, rotaries, batch, table_stride, columns, blocks,
    slots, pieces, H: tl.constexpr, T: tl.constexpr, SEQUENCES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    piece = claim_piece(tl.arange(0, SEQUENCES), batch, sequences, tokens, columns, pieces, H, T)
    await_inputs(PDL)
    if piece.runs == 0:
        return
    table = batch.tables + piece.sequence.to(tl.int64) * table_stride
    rows = tl.arange(0, T.rows)
    token, heads, live, positions = piece_rows(piece, rows, H)
    mixed, score = _attend(
        given, latents, rotaries, token, heads, live, positions, piece.first, piece.end,
        table, blocks, H, T, False,
    )  # fmt: skip
    leave_piece(given, slots, piece, mixed, score, rows, tl.arange(0, H.latent_width), H)


@triton.jit
def decode_runs(each, batch, sequences, tokens, columns, pieces, H: tl.constexpr, T: tl.constexpr):
    """Each sequence's first row, and its runs."""
    starts, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    sizes = tl.where(counts == 1, tl.cdiv(lengths, T.keys), 0)
    taken = (counts == 1) | ((counts > 1) & (tokens <= sequences))
    return starts, tl.where(taken, tl.maximum(sizes // run_length(sizes, pieces), 1), 0)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "pieces"])
def decode(
    tokens, sequences, given, latents, rotaries, batch, table_stride, columns, blocks,
    partial, pieces, H: tl.constexpr, T: tl.constexpr, SEQUENCES: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The sequences with one query, and all of them in a step that `prefill` is spared."""
    let_next_start(PDL)
    across: tl.constexpr = (H.heads + T.rows - 1) // T.rows
    heads, each = tl.program_id(0) % across * T.rows + tl.arange(0, T.rows), tl.arange(0, SEQUENCES)
    starts, shares = decode_runs(each, batch, sequences, tokens, columns, pieces, H, T)
    split = tl.where(shares > 1, shares, 0)
    firsts = tl.cumsum(split, 0) - split
    sequence, run, runs = claim(shares, tl.program_id(0) // across)
    place = tl.sum(tl.where(each == sequence, firsts, 0)) + run
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    if tl.program_id(0) == tl.num_programs(0) - 1:  # the least likely to have a run
        await_inputs(PDL)
        tl.store(partial.tokens + each, starts)
        tl.store(partial.firsts + each, firsts)
        tl.store(partial.runs + each, shares)
    if runs == 0:
        return
    table = batch.tables + sequence.to(tl.int64) * table_stride
    size = tl.cdiv(length, T.keys)
    first, last = run * size // runs * T.keys, (run + 1) * size // runs * T.keys
    await_inputs(PDL)
    for query in range(count):
        token, end = start + query, tl.minimum(last, length - count + query + 1)
        mixed, score = _attend(
            given, latents, rotaries, token, heads, heads < H.heads, None,
            first, end, table, blocks, H, T, False,
        )  # fmt: skip
        _put_run(given.absorbed, token, partial, place, runs, heads, mixed, score, H)


@triton.jit(do_not_specialize=["runs", "blocks"])
def gather(
    runs, given, latents, rotaries, selected, blocks, partial,
    H: tl.constexpr, T: tl.constexpr, TOP: tl.constexpr, TOP_WIDTH: tl.constexpr,
):  # fmt: skip
    """Each token over its own slots, in `runs` equal runs."""
    across: tl.constexpr = (H.heads + T.rows - 1) // T.rows
    heads = tl.program_id(0) % across * T.rows + tl.arange(0, T.rows)
    place = tl.program_id(0) // across
    token, run = place // runs, place % runs
    if (runs > 1) & (tl.program_id(0) % (across * runs) == 0):
        tl.store(partial.tokens + token, token)
        tl.store(partial.firsts + token, place)
        tl.store(partial.runs + token, runs)
    table, each = row_at(selected, token), tl.arange(0, TOP_WIDTH)
    count = tl.sum((tl.load(table + each, each < TOP, -1) >= 0).to(tl.int32))
    size = tl.cdiv(count, T.keys)
    first = run * size // runs * T.keys
    end = tl.minimum((run + 1) * size // runs * T.keys, count)
    mixed, score = _attend(
        given, latents, rotaries, token, heads, heads < H.heads, None,
        first, end, table, blocks, H, T, True,
    )  # fmt: skip
    _put_run(given.absorbed, token, partial, place, runs, heads, mixed, score, H)


@triton.jit
def merge(absorbed, partial, H: tl.constexpr, PDL: tl.constexpr):
    """One head of one token."""
    let_next_start(PDL)
    await_inputs(PDL)
    item, head = tl.program_id(0) // H.heads, tl.program_id(0) % H.heads
    runs, columns = tl.load(partial.runs + item), tl.arange(0, H.latent_width)
    first, token = tl.load(partial.firsts + item), tl.load(partial.tokens + item)
    if runs > 1:
        result = joined(
            partial, first * H.heads + head, runs, columns, True, H.heads, H.latent_size, 4
        )
        tl.store(
            absorbed + _absorbed_row(token, head, H) + columns, result, columns < H.latent_size
        )
