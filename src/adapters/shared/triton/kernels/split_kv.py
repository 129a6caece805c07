"""Split-KV for a few queries on a long context, whose tiles of rows alone cannot fill the device.

Each tile's keys are cut into runs, about `pieces` in all. The last of a tile's runs to finish joins
them, in a fixed order. A step may have no such sequence, so the grid is just `pieces` wide, and its
programs take the runs in turns.
"""

import triton
import triton.language as tl

from .softmax import LOWEST, claim

SHORTEST_CONTEXT = tl.constexpr(1024)
# A run of fewer keys saves less than joining it costs.
_SHORTEST_RUN = tl.constexpr(256)


@triton.jit
def splits_keys(rows, cached, MOST_ROWS: tl.constexpr):
    return (rows <= MOST_ROWS) & (cached >= SHORTEST_CONTEXT)


@triton.jit
def count_runs(tiles, keys, pieces):
    """For each tile of each sequence."""
    keys = keys.to(tl.int64)
    share = keys * pieces // tl.maximum(tl.sum(tiles * keys), 1)
    return tl.maximum(tl.minimum(share, keys // _SHORTEST_RUN), 1).to(tl.int32)


@triton.jit
def claim_run(tiles, runs, index):
    """The sequence, tile and run, the tile's runs, and the first one's place among the partials."""
    sequence, item, _ = claim(tiles * runs, index)
    each = tl.arange(0, tiles.shape[0])
    across = tl.sum(tl.where(each == sequence, tiles, 0))
    own = tl.sum(tl.where(each == sequence, runs, 0))
    before = tl.sum(tl.where((each < sequence) & (runs > 1), tiles * runs, 0))
    # Neighbours read the same keys, and so share them in the L2 cache.
    return sequence, item % across, item // across, own, before + item % across * own


@triton.jit
def run_keys(first, end, run, runs, KEYS: tl.constexpr):
    """A run's share of the keys from `first` to `end`, in whole tiles."""
    skipped, size = first // KEYS, tl.cdiv(end, KEYS) - first // KEYS
    start, stop = skipped + run * size // runs, skipped + (run + 1) * size // runs
    return tl.maximum(start * KEYS, first), tl.minimum(stop * KEYS, end)


@triton.jit
def join_runs(partial, first, run, runs, mixed, score, out, live, SIZE: tl.constexpr):
    """Takes a run's result and the logarithm of its weight. `out` has each row's address."""
    ROWS: tl.constexpr = mixed.shape[0]
    WIDTH: tl.constexpr = mixed.shape[1]
    SPAN: tl.constexpr = min(WIDTH, 128)
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    if runs == 1:
        tl.store(out[:, None] + columns, mixed, live[:, None] & (columns < SIZE))
    else:
        own = (first + run) * ROWS + rows
        tl.store(partial.data + own[:, None] * WIDTH + columns, mixed, live[:, None])
        tl.store(partial.scores + own, score, live)
        tl.debug_barrier()  # every thread has stored before one of them says so
        if tl.atomic_add(partial.finished + first, 1, sem="acq_rel") == runs - 1:
            tl.store(partial.finished + first, 0)
            for column in range(0, WIDTH, SPAN):
                span = column + tl.arange(0, SPAN)[None, :]
                joined = _joined(partial, first * ROWS + rows, runs, span, live, WIDTH)
                tl.store(out[:, None] + span, joined, live[:, None] & (span < SIZE))


@triton.jit
def _joined(partial, rows, runs, span, live, WIDTH: tl.constexpr):
    ROWS: tl.constexpr = rows.shape[0]
    mixed = tl.zeros([ROWS, span.shape[1]], tl.float32)
    top, total = tl.full([ROWS, 1], LOWEST, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    for run in tl.range(runs, loop_unroll_factor=2):
        at = (rows + run * ROWS)[:, None]
        # Other processors wrote these, so this one's own cache is bypassed.
        score = tl.load(partial.scores + at, live[:, None], 0.0, cache_modifier=".cg")
        part = tl.load(partial.data + at * WIDTH + span, live[:, None], 0.0, cache_modifier=".cg")
        highest = tl.maximum(top, score)
        decay, weight = tl.exp2(top - highest), tl.exp2(score - highest)
        mixed, top, total = mixed * decay + part * weight, highest, total * decay + weight
    return mixed / total
