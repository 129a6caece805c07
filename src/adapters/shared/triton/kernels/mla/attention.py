"""Latent attention, with the expansion absorbed into the queries and taken out of the results.

`absorbed` is [tokens * heads, latent size]. `project` fills it from the queries, attention puts
each row's mix of latents in that row's place, and `project` turns those into values. All heads
share each key, so a tile's rows are heads, and a tile of latents is loaded once for both products.

`decode` is bound by memory. The keys of all sequences are cut into about `pieces` equal runs, and
`merge` joins a token's runs in a launch of its own: a run's result is too wide for one program to
read hundreds. `gather` does the same over each token's selected slots. `prefill` takes ROWS
(token, head) pairs of one sequence, latest first because those see the most keys. `extend` takes
the sequences that have only a few such tiles and a long context, by split-KV.

With T.turned both products are transposed. Keys and latent columns are then the long side of the
result, which suits tensor cores that take 64 rows when there are only 16 heads.
"""

import triton
import triton.language as tl

from ..pdl import await_inputs, let_next_start
from ..rows import row_at
from ..softmax import LOWEST, claim, ranges, run_length
from ..split_kv import claim_run, count_runs, join_runs, run_keys, splits_keys
from .cache import find_keys, read_keys, read_rows

_UNSPECIALISED = ["tokens", "sequences", "table_stride", "columns", "blocks"]
# Weights are kept times 2^14. In float16, those of a long context would else round to nothing.
_LIFT = tl.constexpr(14.0)


@triton.jit(do_not_specialize=["tokens"])
def project(
    tokens, x, weights, out, P: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Each head of x times that head's own matrix."""
    let_next_start(PDL)
    across: tl.constexpr = (P.outputs + OUTPUTS - 1) // OUTPUTS
    head, tile = tl.program_id(0) // across % P.heads, tl.program_id(0) // (across * P.heads)
    rows = tile * ROWS + tl.arange(0, ROWS)
    n = (tl.program_id(0) % across * OUTPUTS + tl.arange(0, OUTPUTS))[None, :]
    x_at = row_at(x, rows)[:, None] + head * P.x_head
    weights_at = weights + head.to(tl.int64) * P.weights_head + n * P.output_stride
    sums = tl.zeros([ROWS, OUTPUTS], tl.float32)
    WHOLE: tl.constexpr = P.inputs <= DEPTH
    await_inputs(PDL and not WHOLE)
    for done in range(0, P.inputs, DEPTH):
        k = done + tl.arange(0, DEPTH)
        live = (k < P.inputs)[:, None] & (n < P.outputs)
        w = tl.load(weights_at + k[:, None] * P.input_stride, live, 0.0)
        await_inputs(PDL and WHOLE)
        a = tl.load(x_at + k[None, :], (rows < tokens)[:, None] & (k < P.inputs)[None, :], 0.0)
        sums = tl.dot(a, w.to(a.dtype), sums, input_precision="ieee")
    at = row_at(out, rows)[:, None] + head * P.outputs + n
    tl.store(at, sums, (rows < tokens)[:, None] & (n < P.outputs))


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
    at = given.absorbed + (token.to(tl.int64) * H.heads + heads) * H.latent_size
    q = read_rows(at, live, H.latent_size, WIDTH)
    at = row_at(given.queries, token) + heads * (H.key_size + H.rotary_size) + H.key_size
    q_rotary = read_rows(at, live, H.rotary_size, H.rotary_width)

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
        highest = tl.maximum(top, tl.max(scores, ALONG) - _LIFT)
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
    firsts = data + (item.to(tl.int64) * H.heads + heads) * H.latent_size
    tl.store(firsts[:, None] + columns, mixed, live[:, None] & (columns < H.latent_size))


@triton.jit
def _put_run(absorbed, token, partial, place, runs, heads, mixed, score, H: tl.constexpr):
    if runs == 1:
        _put(absorbed, token, heads, heads < H.heads, mixed, H)
    else:
        _put(partial.data, place, heads, heads < H.heads, mixed, H)
        tl.store(partial.scores + place * H.heads + heads, score, heads < H.heads)


@triton.jit
def _extends(counts, lengths, H: tl.constexpr):
    return (counts > 1) & splits_keys(counts * H.heads, lengths - counts, H.split_rows)


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "pieces"])
def extend(
    tokens, sequences, given, latents, rotaries, batch, table_stride, columns, blocks,
    partial, pieces, H: tl.constexpr, T: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    _, counts, lengths = ranges(batch, tl.arange(0, SEQUENCES), sequences, tokens, columns, H)
    tiles = tl.where(_extends(counts, lengths, H), tl.cdiv(counts * H.heads, T.rows), 0)
    splits = count_runs(tiles, lengths, pieces)
    for index in range(tl.program_id(0), tl.sum(tiles * splits), pieces):
        sequence, tile, run, runs, place = claim_run(tiles, splits, index)
        start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
        table = batch.tables + sequence.to(tl.int64) * table_stride
        rows = tile * T.rows + tl.arange(0, T.rows)
        token, heads, live = start + rows // H.heads, rows % H.heads, rows < count * H.heads
        positions = tl.minimum(length - count + rows // H.heads, length - 1)
        first, end = run_keys(0, length, run, runs, T.keys)
        mixed, score = _attend(
            given, latents, rotaries, token, heads, live, positions, first, end, table, blocks,
            H, T, False,
        )  # fmt: skip
        out = given.absorbed + (token.to(tl.int64) * H.heads + heads) * H.latent_size
        join_runs(partial, place, run, runs, mixed, score, out, live, H.latent_size)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def prefill(
    tokens, sequences, given, latents, rotaries, batch, table_stride, columns, blocks,
    H: tl.constexpr, T: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """The other sequences with more than one query."""
    _, counts, lengths = ranges(batch, tl.arange(0, SEQUENCES), sequences, tokens, columns, H)
    taken = (counts > 1) & ~_extends(counts, lengths, H)
    shares = tl.where(taken, tl.cdiv(counts * H.heads, T.rows), 0)
    sequence, tile, tiles = claim(shares, tl.program_id(0))
    if tiles == 0:
        return
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    table = batch.tables + sequence.to(tl.int64) * table_stride
    first_row = (tiles - 1 - tile) * T.rows
    rows = first_row + tl.arange(0, T.rows)
    token, heads, live = start + rows // H.heads, rows % H.heads, rows < count * H.heads
    positions = tl.minimum(length - count + rows // H.heads, length - 1)
    end = tl.minimum(length - count + (first_row + T.rows - 1) // H.heads + 1, length)
    mixed, _score = _attend(
        given, latents, rotaries, token, heads, live, positions, 0, end, table, blocks, H, T, False
    )
    _put(given.absorbed, token, heads, live, mixed, H)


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
    starts, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    sizes = tl.where(counts == 1, tl.cdiv(lengths, T.keys), 0)
    taken = (counts == 1) | ((counts > 1) & (tokens <= sequences))
    shares = tl.where(taken, tl.maximum(sizes // run_length(sizes, pieces), 1), 0)
    split = tl.where(shares > 1, shares, 0)
    firsts = tl.cumsum(split, 0) - split
    sequence, run, runs = claim(shares, tl.program_id(0) // across)
    place = tl.sum(tl.where(each == sequence, firsts, 0)) + run
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    if tl.program_id(0) == 0:
        await_inputs(PDL)  # even if it has no run, for the sake of the kernels after this one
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
def merge(absorbed, partial, H: tl.constexpr, MOST: tl.constexpr, PDL: tl.constexpr):
    """One head of one token, from up to MOST runs, eight at a time so that their loads overlap."""
    let_next_start(PDL)
    await_inputs(PDL)
    item, head = tl.program_id(0) // H.heads, tl.program_id(0) % H.heads
    runs = tl.load(partial.runs + item)
    if runs < 2:
        return
    first, each = tl.load(partial.firsts + item) * H.heads + head, tl.arange(0, MOST)
    scores = tl.load(partial.scores + first + each * H.heads, each < runs, float("-inf"))
    top = tl.max(scores)
    WIDTH: tl.constexpr = H.latent_width
    mixed = tl.zeros([8, WIDTH], tl.float32)
    for run in range(0, runs, 8):
        these = run + tl.arange(0, 8)
        at, live = first + these * H.heads, these < runs
        weights = tl.exp2(tl.load(partial.scores + at, live, float("-inf")) - top)
        parts = read_rows(partial.data + at * H.latent_size, live, H.latent_size, WIDTH)
        mixed += parts * weights[:, None]
    columns = tl.arange(0, WIDTH)
    row = tl.load(partial.tokens + item).to(tl.int64) * H.heads + head
    result = tl.sum(mixed, 0) / tl.sum(tl.exp2(scores - top))
    tl.store(absorbed + row * H.latent_size + columns, result, columns < H.latent_size)
