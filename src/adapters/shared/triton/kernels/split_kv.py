"""Split-KV for a few queries on a long context, whose tiles of rows alone cannot fill the device.

Each tile's keys are cut into runs, at most `pieces` in all, and each run leaves its result in a
slot. Together they are megabytes, so `join_runs` is a launch of its own, in which each slot's
program takes a share of the tile's rows, and joins their runs in a fixed order.
"""

import triton
import triton.language as tl

from .pdl import await_inputs, let_next_start
from .softmax import LOWEST, claim

SHORTEST_CONTEXT = tl.constexpr(1024)
# A run of fewer keys saves less than joining it costs.
_SHORTEST_RUN = tl.constexpr(256)


@triton.jit
def splits_keys(rows, cached, MOST_ROWS: tl.constexpr):
    return (rows <= MOST_ROWS) & (cached >= SHORTEST_CONTEXT)


@triton.jit
def shortest_run(tiles, cached, pieces):
    """In cached keys, so that the runs of all these tiles are at most `pieces`."""
    work = tl.sum(tiles * cached.to(tl.int64), 0)
    return tl.maximum(tl.cdiv(work, pieces), _SHORTEST_RUN).to(tl.int32)


@triton.jit
def count_runs(tiles, cached, pieces):
    """For each tile of each sequence. Every tile sees the cached keys, so no run is empty."""
    return tl.where(tiles > 0, tl.maximum(cached // shortest_run(tiles, cached, pieces), 1), 1)


@triton.jit
def claim_run(each, tiles, runs, index):
    """The sequence, tile and run, the tile's runs, and its first slot. Past the end, 0 runs."""
    sequence, item, _ = claim(tiles * runs, index)
    across = tl.maximum(tl.sum(tl.where(each == sequence, tiles, 0)), 1)
    own = tl.sum(tl.where(each == sequence, runs, 0))
    before = tl.sum(tl.where((each < sequence) & (runs > 1), tiles * runs, 0))
    # Neighbours read the same keys, and so share them in the L2 cache. The latest rows go first.
    tile = across - 1 - item % across
    return sequence, tile, item // across, own, before + tile * own


@triton.jit
def run_keys(first, end, run, runs, KEYS: tl.constexpr):
    """A run's share of the keys from `first` to `end`, in whole tiles."""
    skipped, size = first // KEYS, tl.cdiv(end, KEYS) - first // KEYS
    start, stop = skipped + run * size // runs, skipped + (run + 1) * size // runs
    return tl.maximum(start * KEYS, first), tl.minimum(stop * KEYS, end)


@triton.jit
def fill_slot(
    slots, first, run, runs, mixed, score, offsets, live, rows, columns, ROWS: tl.constexpr
):
    """With some rows of a run's result, the logarithms of their weights, and where they go."""
    own = (first + run) * ROWS + rows
    tl.store(slots.data + own[:, None] * mixed.shape[1] + columns[None, :], mixed, live[:, None])
    tl.store(slots.scores + own, score, live)
    tl.store(slots.offsets + own, tl.where(live, offsets, -1))
    tl.store(slots.firsts + first + run, first)
    tl.store(slots.runs + first + run, runs)


@triton.jit
def leave_run(
    slots, first, run, runs, mixed, score, out, offsets, live, rows, columns, SIZE: tl.constexpr
):  # fmt: skip
    """An only run's result goes straight to `out + offsets`."""
    if slots is None or runs == 1:
        at = out + offsets[:, None] + columns[None, :]
        tl.store(at, mixed.to(out.dtype.element_ty), live[:, None] & (columns < SIZE)[None, :])
    else:
        ROWS: tl.constexpr = mixed.shape[0]
        fill_slot(slots, first, run, runs, mixed, score, offsets, live, rows, columns, ROWS)


@triton.jit
def join_runs(
    slots, out, ROWS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, PDL: tl.constexpr
):  # fmt: skip
    let_next_start(PDL)
    await_inputs(PDL)
    slot = tl.program_id(0)
    first, runs = tl.load(slots.firsts + slot), tl.load(slots.runs + slot)
    if runs == 0:
        return
    AT_ONCE: tl.constexpr = max(1024 // WIDTH, 1)
    columns = tl.arange(0, WIDTH)[None, :]
    start, end = (slot - first) * ROWS // runs, (slot - first + 1) * ROWS // runs
    for row in range(start, end, AT_ONCE):
        rows = (row + tl.arange(0, AT_ONCE))[:, None]
        offsets = tl.load(slots.offsets + slot * ROWS + rows, rows < end, -1)
        result = joined(slots, first * ROWS + rows, runs, columns, rows < end, ROWS, WIDTH, 8)
        tl.store(out + offsets + columns, result, (offsets >= 0) & (columns < SIZE))
    tl.debug_barrier()  # every thread has read it
    tl.store(slots.runs + slot, 0)


@triton.jit
def joined(
    partial, rows, runs, columns, live, STEP: tl.constexpr, SIZE: tl.constexpr, WARPS: tl.constexpr
):
    """`rows` is one row or a column of them, and the same of the next run lie STEP further on.

    It reads as many runs at once as the registers of WARPS warps hold.
    """
    total = tl.zeros_like(rows).to(tl.float32)
    mixed, top = total + tl.zeros(columns.shape, tl.float32), total + LOWEST
    AT_ONCE: tl.constexpr = min(max(2048 * WARPS // mixed.numel, 1), 16)
    for done in range(0, runs, AT_ONCE):
        scores, parts, highest = tl.tuple([]), tl.tuple([]), top
        for each in tl.static_range(AT_ONCE):
            at, there = rows + (done + each) * STEP, live & (done + each < runs)
            # Other processors wrote these, so this one's own cache is bypassed.
            scores += (tl.load(partial.scores + at, there, float("-inf"), cache_modifier=".cg"),)
            at, there = partial.data + at * SIZE + columns, there & (columns < SIZE)
            parts += (tl.load(at, there, 0.0, cache_modifier=".cg"),)
        tl.debug_barrier()  # or the assembler would put off loads, to save registers
        for each in tl.static_range(AT_ONCE):
            highest = tl.maximum(highest, scores[each])
        decay = tl.exp2(top - highest)
        mixed, top, total = mixed * decay, highest, total * decay
        for each in tl.static_range(AT_ONCE):
            weight = tl.exp2(scores[each] - top)
            mixed, total = mixed + parts[each] * weight, total + weight
    return mixed / total
