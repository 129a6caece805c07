"""A routed mixture of experts, with every decision made on the device.

A *pair* is one token's j-th choice, numbered token * chosen + j. `route` gives each pair its expert
and weight, and `group` lists the pairs expert by expert. `grouped_matmul` gives each expert as
many tiles as its pairs need, so an expert that nobody chose is never read. `combine` adds a
token's pairs up in a fixed order. Nothing is atomic, so a run can be repeated to the bit.
Experts are numbered among those that are held, and one on another rank is -1.
"""

import triton
import triton.language as tl

from .epilogue import write_pairs
from .pdl import await_inputs, let_next_start
from .rows import row_at
from .softmax import claim

_FAR = tl.constexpr(1e30)


@triton.jit
def _best_groups(ranks, groups, members, R: tl.constexpr):
    worth = tl.zeros(groups.shape, tl.float32)
    for _ in tl.static_range(tl.constexpr(R.group_leaders)):
        best = tl.max(ranks, 1, keep_dims=True)
        leader = tl.min(tl.where(ranks == best, members, R.group_size), 1, keep_dims=True)
        ranks = tl.where(members == leader, float("-inf"), ranks)
        worth += best
    others = tl.trans(worth)
    ahead = (others > worth) | ((others == worth) & (tl.trans(groups) < groups))
    return tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < R.chosen_groups


@triton.jit
def route(
    logits, bias, scales, experts, shares,
    R: tl.constexpr, GROUPS: tl.constexpr, MEMBERS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token. Its experts are laid out as [group, member]."""
    let_next_start(PDL)
    await_inputs(PDL)
    token = tl.program_id(0)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, MEMBERS)[None, :]
    each, live = groups * R.group_size + members, (groups < R.groups) & (members < R.group_size)
    x = tl.load(row_at(logits, token) + each, live, float("-inf"))
    if R.sigmoid:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    ranks = scores if bias is None else scores + tl.load(bias + each, live, 0.0)
    # A row that is not finite must still name experts that exist.
    ranks = tl.where(live, tl.where(tl.abs(ranks) < _FAR, ranks, -_FAR), float("-inf"))
    if R.chosen_groups < R.groups:
        ranks = tl.where(_best_groups(ranks, groups, members, R), ranks, float("-inf"))

    # Integers that sort as the floats do, since a warp finds their maximum in one instruction.
    keys = ranks.to(tl.int32, bitcast=True)
    keys = tl.where(keys < 0, -(keys & 0x7FFFFFFF), keys)
    choices = tl.full(each.shape, -1, tl.int32)
    for choice in tl.static_range(tl.constexpr(R.chosen)):
        taken = live & (each == tl.min(tl.where(keys == tl.max(keys), each, R.count)))
        choices, keys = tl.where(taken, choice, choices), tl.where(taken, -0x7FFFFFFF, keys)
    chosen = choices >= 0
    if R.normalized:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    if scales is not None:
        scores *= tl.load(scales + each, chosen, 0.0)
    if R.before + R.after > 0:
        each = tl.where((each >= R.before) & (each < R.count - R.after), each - R.before, -1)
    tl.store(experts + token * R.chosen + choices, each, chosen)
    tl.store(shares + token * R.chosen + choices, scores * R.scale, chosen)


@triton.jit
def expert_of(pair, experts, ROUTED: tl.constexpr, PDL: tl.constexpr):
    """With ROUTED, a kernel has already awaited `route`, so the inputs are yet to be awaited."""
    await_inputs(PDL and not ROUTED)
    return tl.load(experts + pair, cache_modifier=".cg")


@triton.jit(do_not_specialize=["pairs"])
def group(pairs, experts, order, starts, counts, SPAN: tl.constexpr, PDL: tl.constexpr):
    """One expert. Its pairs go after those of every expert before it."""
    await_inputs(PDL)
    expert, earlier = tl.program_id(0), tl.zeros([SPAN], tl.int32)
    for first in range(0, pairs, SPAN):
        each = first + tl.arange(0, SPAN)
        earlier += (tl.load(experts + each, each < pairs, expert) < expert).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, pairs, SPAN):
        each = first + tl.arange(0, SPAN)
        mine = tl.load(experts + each, each < pairs, -1) == expert
        tl.store(order + end + tl.cumsum(mine.to(tl.int32), 0) - 1, each, mine)
        end += tl.sum(mine.to(tl.int32))
    tl.store(starts + expert, start)
    tl.store(counts + expert, end - start)


@triton.jit
def claim_tile(
    counts, COUNT: tl.constexpr, COUNT_WIDTH: tl.constexpr, N: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """This program's expert, its place among that one's, and that one's tiles of rows, or 0."""
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    each = tl.arange(0, COUNT_WIDTH)
    shares = tl.cdiv(tl.load(counts + each, each < COUNT, 0), ROWS) * across
    expert, place, share = claim(shares, tl.program_id(0))
    return expert, place, share // across


@triton.jit
def tile_pairs(order, starts, counts, expert, tile, ROWS: tl.constexpr):
    """The pairs, and which exist. A tile at the edge repeats the last, to spare the loop masks."""
    rows, count = tile * ROWS + tl.arange(0, ROWS), tl.load(counts + expert)
    return tl.load(order + tl.load(starts + expert) + tl.minimum(rows, count - 1)), rows < count


@triton.jit
def grouped_matmul(
    x, scales, weights, weight_scales, bias, gate, out, order, starts, counts,
    COUNT: tl.constexpr, COUNT_WIDTH: tl.constexpr, SHARED: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OPERAND: tl.constexpr, PAIRS: tl.constexpr,
    GATE: tl.constexpr, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr,
    LAUNCH_DEPENDENTS: tl.constexpr,
):  # fmt: skip
    """Row p of `out` is row p // SHARED of `x` times its expert's [N, K], transposed.

    With PAIRS, gate and up alternate in `weights`. An expert's tiles of rows are neighbours in the
    grid, so they share each tile of its weights in the L2 cache.
    """
    let_next_start(LAUNCH_DEPENDENTS)
    expert, place, tiles = claim_tile(counts, COUNT, COUNT_WIDTH, N, ROWS, OUTPUTS)
    if tiles == 0:
        return
    pairs, live = tile_pairs(order, starts, counts, expert, place % tiles, ROWS)
    first_output = place // tiles * OUTPUTS
    outputs, k = first_output + tl.arange(0, OUTPUTS), tl.arange(0, DEPTH)
    n = expert.to(tl.int64) * N + tl.minimum(outputs, N - 1)
    x_at = row_at(x, pairs // SHARED)[:, None] + k[None, :]
    weights_at = weights + n[None, :] * K + k[:, None]

    sums = tl.zeros([ROWS, OUTPUTS], tl.float32 if scales is None else tl.int32)
    for done in range(0, K, DEPTH):
        if K % DEPTH == 0:
            a, w = tl.load(x_at), tl.load(weights_at)
        else:
            a = tl.load(x_at, k[None, :] < K - done, 0)
            w = tl.load(weights_at, k[:, None] < K - done, 0)
        a, w = a.to(OPERAND), w.to(OPERAND)
        if scales is not None and not OPERAND.is_int8():
            sums += tl.dot(a, w).to(tl.int32)  # one tile's sum is below 2^24, so it is exact
        else:
            sums = tl.dot(a, w, sums, input_precision="ieee", out_dtype=sums.dtype)
        x_at += DEPTH
        weights_at += DEPTH

    y = sums.to(tl.float32)
    if scales is not None:
        y *= tl.load(scales + pairs // SHARED)[:, None] * tl.load(weight_scales + n)[None, :]
    write_pairs(y, pairs, live, expert, first_output, bias, gate, out, N, PAIRS, GATE)


@triton.jit
def combine(results, experts, shares, out, R: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    spans: tl.constexpr = (R.width + SPAN - 1) // SPAN
    token, columns = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    at, live = row_at(out, token) + columns, columns < R.width
    total = tl.load(at, live, 0.0).to(tl.float32)
    for choice in tl.static_range(tl.constexpr(R.chosen)):
        pair = token * R.chosen + choice
        result = tl.load(row_at(results, pair) + columns, live, 0.0).to(tl.float32)
        if R.before + R.after > 0:
            result = tl.where(tl.load(experts + pair) >= 0, result, 0.0)
        total += result * tl.load(shares + pair)
    tl.store(at, total, live)
