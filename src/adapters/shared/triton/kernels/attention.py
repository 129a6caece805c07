"""Paged attention, causal or up to each token's horizon.

Queries and output are [tokens, heads * size].

The host knows only the step's counts, so each program works out its own piece from the lengths.
KV heads vary fastest along the grid: neighbours then read the same blocks.

`prefill` is bound by arithmetic. A program takes ROWS rows of one sequence, latest first because
those see the most keys, and masks only the tiles on the diagonal.

`extend` takes the sequences that have only a few such tiles and a long context, by split-KV.

`decode` is bound by memory. The keys of all sequences are cut into about `pieces` equal runs, so
that one long context fills the device, alone or among short ones. The last program of a sequence
to finish merges its runs, in a fixed order, which saves a second launch.
"""

import triton
import triton.language as tl

from .formats import fold_cache
from .pdl import await_inputs, let_next_start, share_inputs
from .softmax import (
    claim,
    empty_state,
    fold_sinks,
    load_queries,
    oldest_key,
    ranges,
    row_mask,
    row_offsets,
    row_places,
    run_length,
)
from .split_kv import claim_run, count_runs, joined, leave_run, run_keys, splits_keys

_UNSPECIALISED = ["tokens", "sequences", "table_stride", "columns", "blocks"]


@triton.jit
def _reach(horizons, start, rows, live, positions, H: tl.constexpr):
    """The last key that each row sees."""
    if horizons is not None:
        positions = tl.maximum(positions, tl.load(horizons + start + rows // H.group, live, 0))
    return positions


@triton.jit
def cached_keys(count, length, H: tl.constexpr):
    """Those that a sequence's first query sees."""
    return length - count - oldest_key(length - count, H)


@triton.jit
def extends(count, length, H: tl.constexpr):
    """Whether a sequence's keys are split."""
    return (count > 1) & splits_keys(count * H.group, cached_keys(count, length, H), H.split_rows)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def prefill(
    tokens, sequences, queries, out, batch, table_stride, columns, keys, values, blocks, scale,
    horizons, sinks,
    H: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The other sequences with more than one query."""
    await_inputs(PDL)
    head = tl.program_id(0) % H.kv_heads
    _, counts, lengths = ranges(batch, tl.arange(0, SEQUENCES), sequences, tokens, columns, H)
    taken = (counts > 1) & ~extends(counts, lengths, H)
    shares = tl.where(taken, tl.cdiv(counts * H.group, ROWS), 0)
    sequence, tile, tiles = claim(shares, tl.program_id(0) // H.kv_heads)
    if tiles == 0:
        return
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    table = batch.tables + sequence.to(tl.int64) * table_stride
    first_row = (tiles - 1 - tile) * ROWS
    rows = first_row + tl.arange(0, ROWS)
    live = rows < count * H.group
    q, factor = load_queries(row_places(queries, start, rows, head, H), live, scale, H)
    positions = tl.minimum(length - count + rows // H.group, length - 1)
    earliest = length - count + first_row // H.group
    end = tl.minimum(length - count + (first_row + ROWS - 1) // H.group + 1, length)
    reach = _reach(horizons, start, rows, live, positions, H)
    if horizons is not None:
        end = tl.minimum(tl.max(reach), length - 1) + 1

    state = empty_state(ROWS, H)
    first = oldest_key(earliest, H)
    if H.window is None:
        first = (earliest + 1) // KEYS * KEYS
        state = fold_cache(
            state, q, factor, positions, 0, first, table, keys, values, blocks, head, H, KEYS, False
        )
    state = fold_cache(
        state, q, factor, positions, first, end, table, keys, values, blocks, head,
        H, KEYS, True, reach,
    )  # fmt: skip
    if sinks is not None:
        state = fold_sinks(state, sinks, rows, head, live, H)
    mixed, _top, total = state
    result = mixed * (values.scale / total)[:, None]
    tl.store(row_places(out, start, rows, head, H), result, row_mask(live, H))


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "pieces"])
def extend(
    tokens, sequences, queries, out, batch, table_stride, columns, keys, values, blocks, scale,
    sinks, slots, pieces,
    H: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A step may have no such sequence, so the grid is `pieces` wide, and takes runs in turns."""
    let_next_start(PDL)
    head, each = tl.program_id(0) % H.kv_heads, tl.arange(0, SEQUENCES)
    _, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    tiles = tl.where(extends(counts, lengths, H), tl.cdiv(counts * H.group, ROWS), 0)
    splits = count_runs(tiles, cached_keys(counts, lengths, H), pieces)
    if tl.program_id(0) == 0:
        await_inputs(PDL)  # even if it has no run, for the sake of the kernels after this one
    for index in range(tl.program_id(0) // H.kv_heads, tl.sum(tiles * splits), pieces):
        sequence, tile, run, runs, slot = claim_run(each, tiles, splits, index)
        start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
        table = batch.tables + sequence.to(tl.int64) * table_stride
        rows = tile * ROWS + tl.arange(0, ROWS)
        live = rows < count * H.group
        await_inputs(PDL)
        q, factor = load_queries(row_places(queries, start, rows, head, H), live, scale, H)
        positions = tl.minimum(length - count + rows // H.group, length - 1)
        first, end = run_keys(oldest_key(length - count, H), length, run, runs, KEYS)
        state = empty_state(ROWS, H)
        if H.window is None:
            clear = tl.maximum(tl.minimum(end, length - count) // KEYS * KEYS, first)
            state = fold_cache(
                state, q, factor, positions, first, clear, table, keys, values, blocks, head,
                H, KEYS, False,
            )  # fmt: skip
            first = clear
        mixed, top, total = fold_cache(
            state, q, factor, positions, first, end, table, keys, values, blocks, head,
            H, KEYS, True,
        )  # fmt: skip
        if sinks is not None:
            mixed, top, total = fold_sinks((mixed, top, total), sinks, rows, head, run == 0, H)
        total = tl.maximum(total, 1e-30)  # a row may see none of a run's keys
        leave_run(
            slots, head * pieces + slot, run, runs, mixed * (values.scale / total)[:, None],
            top + tl.log2(total), out.data, row_offsets(out, start, rows, head, H), live,
            tl.arange(0, ROWS), tl.arange(0, H.width), H.size,
        )  # fmt: skip


@triton.jit
def leave_rows(state, scale, out, start, rows, live, partial, runs, H: tl.constexpr):
    """The result of one of a token's runs. An only run's is final."""
    mixed, top, total = state
    program, result = tl.program_id(0), mixed * (scale / total)[:, None]
    if runs == 1:
        tl.store(row_places(out, start, rows, program % H.kv_heads, H), result, row_mask(live, H))
    else:
        at, dims = program * H.group + rows, tl.arange(0, H.width)[None, :]
        tl.store(partial.data + at[:, None] * H.width + dims, result, live[:, None])
        tl.store(partial.scores + at, top + tl.log2(total), live)


@triton.jit
def merge_if_last(out, start, sequence, partial, run, runs, H: tl.constexpr):
    if runs > 1:
        program, head = tl.program_id(0), tl.program_id(0) % H.kv_heads
        finished = partial.finished + sequence * H.kv_heads + head
        tl.debug_barrier()  # every thread has stored before one of them says so
        if tl.atomic_add(finished, 1, sem="acq_rel") == runs - 1:
            tl.store(finished, 0)
            members, dims = tl.arange(0, H.group_width), tl.arange(0, H.width)[None, :]
            rows = (program - run * H.kv_heads) * H.group + members[:, None]
            STEP: tl.constexpr = H.kv_heads * H.group
            merged = joined(partial, rows, runs, dims, members[:, None] < H.group, STEP, H.width, 2)
            places = row_places(out, start, members, head, H)
            tl.store(places, merged, row_mask(members < H.group, H))


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "pieces"])
def decode(
    tokens, sequences, queries, out, batch, table_stride, columns, keys, values, blocks, scale,
    horizons, sinks, partial, pieces,
    H: tl.constexpr, SEQUENCES: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The sequences with one query, and all of them in a step that `prefill` is spared.

    A short prompt leaves most processors idle, so it runs beside `prefill`.
    """
    let_next_start(PDL)
    program, head = tl.program_id(0), tl.program_id(0) % H.kv_heads
    _, counts, lengths = ranges(batch, tl.arange(0, SEQUENCES), sequences, tokens, columns, H)
    sizes = tl.where(counts == 1, tl.cdiv(lengths - oldest_key(lengths - 1, H), KEYS), 0)
    taken = (counts == 1) | ((counts > 1) & (tokens <= sequences))
    shares = tl.where(taken, tl.maximum(sizes // run_length(sizes, pieces), 1), 0)
    sequence, run, runs = claim(shares, program // H.kv_heads)
    if runs == 0:
        if program == 0:
            await_inputs(PDL)  # for the sake of the kernels after this one
        return
    start, count, length = ranges(batch, sequence, sequences, tokens, columns, H)
    table = batch.tables + sequence.to(tl.int64) * table_stride
    first, end = run_keys(oldest_key(length - count, H), length, run, runs, KEYS)
    if tokens > sequences:
        share_inputs(PDL)
    else:
        await_inputs(PDL)

    for first_row in range(0, count * H.group, ROWS):
        rows = first_row + tl.arange(0, ROWS)
        live = rows < count * H.group
        q, factor = load_queries(row_places(queries, start, rows, head, H), live, scale, H)
        positions = tl.minimum(length - count + rows // H.group, length - 1)
        state = fold_cache(
            empty_state(ROWS, H), q, factor, positions, first, end,
            table, keys, values, blocks, head, H, KEYS, True,
            _reach(horizons, start, rows, live, positions, H),
        )  # fmt: skip
        if sinks is not None:
            state = fold_sinks(state, sinks, rows, head, run == 0, H)
        leave_rows(state, values.scale, out, start, rows, live, partial, runs, H)
    merge_if_last(out, start, sequence, partial, run, runs, H)
    if program == 0:
        await_inputs(PDL)
