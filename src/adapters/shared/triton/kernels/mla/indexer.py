"""The indexer of sparse MLA: a score for each position that a token sees, and the best of them.

`scores` is [rows, context], for a slice of the step's tokens. A score is kept as an int32 that
sorts as its float32 does. A token that sees no more than top-k positions needs none.

`pick` does not sort. It finds the k-th best score two bits at a time, by counting, and then keeps
what passes in order of position.
"""

import triton
import triton.language as tl

from ..numbers import clamp_index
from ..rows import row_at
from ..softmax import ranges
from .cache import find_keys, read_keys, read_rows

_UNSPECIALISED = ["first_token", "tokens", "sequences", "table_stride", "columns", "blocks"]
_LEAST = tl.constexpr(-(2**31))


@triton.jit
def _locate(
    token, tokens, sequences, batch, table_stride, columns,
    H: tl.constexpr, SEQUENCES: tl.constexpr,
):  # fmt: skip
    """A token's block table, and how many positions it sees: none if it is padding."""
    each = tl.arange(0, SEQUENCES)
    starts, counts, lengths = ranges(batch, each, sequences, tokens, columns, H)
    mine = (starts <= token) & (token - starts < counts)
    sequence = tl.max(tl.where(mine, each, 0))
    seen = tl.max(tl.where(mine & (each == sequence), lengths - counts + token - starts + 1, 0))
    return batch.tables + sequence.to(tl.int64) * table_stride, seen


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "runs", "context"])
def score(
    first_token, tokens, sequences, runs, queries, weights, plane, scores, context,
    batch, table_stride, columns, blocks,
    H: tl.constexpr, X: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    """One of a token's `runs` runs of keys. An fp8 cache's scale would change no order."""
    row, run = tl.program_id(0) // runs, tl.program_id(0) % runs
    token = first_token + row
    table, seen = _locate(token, tokens, sequences, batch, table_stride, columns, H, SEQUENCES)
    size = tl.cdiv(tl.cdiv(seen, KEYS), runs) * KEYS
    first, end = run * size, tl.minimum((run + 1) * size, seen)
    if (seen <= X.top_k) | (first >= end):
        return
    heads = tl.arange(0, X.heads_width)
    q = read_rows(row_at(queries, token) + heads * X.size, heads < X.heads, X.size, X.width)
    by_head = tl.load(row_at(weights, token) + heads, heads < X.heads, 0.0).to(tl.float32)
    for tile in range(first, end, KEYS):
        places = tile + tl.arange(0, KEYS)
        block, offset = find_keys(table, tile, end, blocks, H, KEYS)
        keys = read_keys(plane, block, offset, places < end, X.size, X.width).to(q.dtype)
        products = tl.dot(keys, tl.trans(q), input_precision="ieee")
        sums = tl.sum(tl.maximum(products, 0.0) * by_head[None, :], 1)
        bits = sums.to(tl.int32, bitcast=True)
        ordered = tl.where(bits < 0, _LEAST - bits, bits)  # both zeros become 0
        tl.store(scores + row.to(tl.int64) * context + places, ordered, places < end)


@triton.jit
def _threshold(scores, seen, TOP: tl.constexpr, SPAN: tl.constexpr):
    """A score that the best TOP reach, and how many of those that equal it may be kept."""
    low = tl.full([], _LEAST, tl.int32)
    step = tl.full([], 1 << 30, tl.int32)
    # The answer is among the 4 * step scores from `low` on. So many reach those, and pass them.
    reach, above = seen, tl.zeros_like(seen)
    while (step > 0) & (reach > TOP):
        bounds = (low + step, low + step + step, low + step + step + step)
        ones = tl.zeros([SPAN], tl.int32)
        twos, threes = ones, ones
        for first in range(0, seen, SPAN):
            places = first + tl.arange(0, SPAN)
            found = tl.load(scores + places, places < seen, _LEAST)
            ones += (found >= bounds[0]).to(tl.int32)
            twos += (found >= bounds[1]).to(tl.int32)
            threes += (found >= bounds[2]).to(tl.int32)
        counts = (tl.sum(ones), tl.sum(twos), tl.sum(threes))
        for quarter in tl.static_range(3):
            enough = counts[quarter] >= TOP
            low = tl.where(enough, bounds[quarter], low)
            reach = tl.where(enough, counts[quarter], reach)
            above = tl.where(enough, above, tl.maximum(above, counts[quarter]))
        step >>= 2
    return low, TOP - above


@triton.jit(do_not_specialize=[*_UNSPECIALISED, "context"])
def pick(
    first_token, tokens, sequences, scores, context, selected, batch, table_stride, columns, blocks,
    H: tl.constexpr, X: tl.constexpr, SEQUENCES: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    token = first_token + tl.program_id(0)
    table, seen = _locate(token, tokens, sequences, batch, table_stride, columns, H, SEQUENCES)
    scores += tl.program_id(0).to(tl.int64) * context
    out = row_at(selected, token)
    threshold, ties = _threshold(scores, seen, X.top_k, SPAN)
    kept = tl.zeros_like(seen)
    for first in range(0, seen, SPAN):
        places = first + tl.arange(0, SPAN)
        found = tl.load(scores + places, (places < seen) & (seen > X.top_k), _LEAST)
        tied = (places < seen) & (found == threshold)
        taken = (found > threshold) | (tied & (tl.cumsum(tied.to(tl.int32), 0) <= ties))
        block = clamp_index(tl.load(table + places // H.block_size, taken, 0), blocks)
        at = kept + tl.cumsum(taken.to(tl.int32), 0) - 1
        tl.store(out + at, block * H.block_size + places % H.block_size, taken)
        ties -= tl.sum(tied.to(tl.int32))
        kept += tl.sum(taken.to(tl.int32))
    for first in range(kept, X.top_k, SPAN):
        places = first + tl.arange(0, SPAN)
        tl.store(out + places, -1, places < X.top_k)
