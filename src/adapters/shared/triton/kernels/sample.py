"""Sampling from float32 [rows, WIDTH] logits, with no sort.

A few programs share a row's first pass, SPAN logits at a time, which is all that a greedy row with
no edits needs. The last to finish does the rest. It edits a copy, and then finds the top-k and
top-p cuts by bisection, in a few passes over a row that the L2 cache holds. Log-probabilities take
one more. Each pass reduces across threads only at its end.
"""

import triton
import triton.language as tl

from .rows import row_at

_NO_TOKEN = tl.constexpr(-1)
_INFINITY = tl.constexpr(float("inf"))
_NO_ID = tl.constexpr(2**31 - 1)
# A smaller share of the likeliest token's weight is nothing in float32.
_LEAST_WEIGHT = tl.constexpr(1e-37)


@triton.jit
def _span(logits, first, size, SPAN: tl.constexpr):
    ids = first + tl.arange(0, SPAN)
    return ids, tl.load(logits + ids, ids < size, -_INFINITY)


@triton.jit
def _no_leaders(SPAN: tl.constexpr):
    """For each of a span's lanes, the largest logit that it has had, and the first id of that."""
    return tl.full([SPAN], -_INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)


@triton.jit
def _leaders(best, best_ids, x, ids, SIZE: tl.constexpr):
    better = (x > best) & (ids < SIZE)
    return tl.where(better, x, best), tl.where(better, ids, best_ids)


@triton.jit
def _first_largest(x, ids):
    top = tl.max(x)
    return top, tl.min(tl.where(x == top, ids, _NO_ID))


@triton.jit
def _survey(
    raw, edited, mask, masked, copied, part, parts,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Gives the highest raw logit, or infinity unless all are finite; and the likeliest allowed."""
    best, best_ids = _no_leaders(SPAN)
    raw_top = best
    for index in range(part, (WIDTH + SPAN - 1) // SPAN, parts):
        first = index * SPAN
        ids, x = _span(raw, first, WIDTH, SPAN)
        finite = (tl.abs(x) < _INFINITY) | (ids >= WIDTH)
        raw_top = tl.maximum(raw_top, tl.where(finite, x, _INFINITY))
        if masked:
            words = tl.load(mask + ids // 32, ids < WIDTH, 0)
            x = tl.where((words >> (ids % 32)) & 1 != 0, x, -_INFINITY)
        best, best_ids = _leaders(best, best_ids, x, ids, SIZE)
        tl.store(edited + ids, x, (ids < WIDTH) & copied)
    top, token = _first_largest(best, best_ids)
    return tl.max(raw_top), top, token


@triton.jit
def _edit(edited, settings, row, edits, WIDTH: tl.constexpr):
    start = tl.maximum(tl.load(settings.edit_starts + row), 0)
    end = tl.minimum(start + tl.load(settings.edit_counts + row), edits)
    for first in range(start, end, 1024):
        at = first + tl.arange(0, 1024)
        ids = tl.load(settings.edit_tokens + at, at < end, -1)
        live = (ids >= 0) & (ids < WIDTH)
        x = tl.load(edited + ids, live, 0.0)
        penalty = tl.load(settings.edit_penalties + at, live, 1.0)
        x = tl.where(x > 0, tl.div_rn(x, penalty), x * penalty)
        tl.store(edited + ids, x + tl.load(settings.edit_biases + at, live, 0.0), live)


@triton.jit
def _likeliest(logits, SIZE: tl.constexpr, SPAN: tl.constexpr):
    best, best_ids = _no_leaders(SPAN)
    for first in range(0, SIZE, SPAN):
        ids, x = _span(logits, first, SIZE, SPAN)
        best, best_ids = _leaders(best, best_ids, x, ids, SIZE)
    return _first_largest(best, best_ids)


@triton.jit
def _weights(x, cut, top, coldness):
    return tl.where(x >= cut, tl.exp((tl.maximum(x, cut) - top) * coldness), 0.0)


@triton.jit
def _mass(logits, cut, top, coldness, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """The weight from `cut` up, and the logits on either side of it. At coldness 0 it counts."""
    mass = tl.zeros([SPAN], tl.float32)
    above, below = mass + _INFINITY, mass - _INFINITY
    for first in range(0, SIZE, SPAN):
        _, x = _span(logits, first, SIZE, SPAN)
        mass += _weights(x, cut, top, coldness)
        above = tl.where(x >= cut, tl.minimum(above, x), above)
        below = tl.where(x >= cut, below, tl.maximum(below, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _raise_cut(logits, cut, top, coldness, needed, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """The highest cut that keeps `needed`. Each bound moves onto a logit, so few passes do."""
    high = top
    while cut < high:
        middle = cut * 0.5 + high * 0.5
        middle = tl.where(middle > cut, middle, high)
        mass, above, below = _mass(logits, middle, top, coldness, SIZE, SPAN)
        cut, high = tl.where(mass >= needed, above, cut), tl.where(mass >= needed, high, below)
    return cut


@triton.jit
def _draw(logits, top, temperature, settings, row, SIZE: tl.constexpr, SPAN: tl.constexpr):
    coldness = tl.div_rn(1.0, temperature)
    least = tl.maximum(tl.load(settings.min_p + row), _LEAST_WEIGHT)
    cut = tl.maximum(top + temperature * tl.log(least), -3e38)
    top_k, top_p = tl.load(settings.top_k + row), tl.load(settings.top_p + row)
    if top_k > 0:
        cut = _raise_cut(logits, cut, top, 0.0, top_k.to(tl.float32), SIZE, SPAN)
    total = _mass(logits, cut, top, coldness, SIZE, SPAN)[0]
    if top_p < 1:
        cut = _raise_cut(logits, cut, top, coldness, total * top_p, SIZE, SPAN)
        total = _mass(logits, cut, top, coldness, SIZE, SPAN)[0]

    # Rounding may leave the goal unreached. The last token that has any weight then stands.
    goal = total * tl.load(settings.uniform + row)
    first, found, left = 0, 0, goal
    while (first < SIZE) & (goal >= 0):
        _, x = _span(logits, first, SIZE, SPAN)
        mass = tl.sum(_weights(x, cut, top, coldness))
        found, left = tl.where(mass > 0, first, found), tl.where(mass > 0, goal, left)
        first, goal = first + SPAN, goal - mass
    ids, x = _span(logits, found, SIZE, SPAN)
    weights = _weights(x, cut, top, coldness)
    passed = tl.min(tl.where((weights > 0) & (tl.cumsum(weights, 0) > left), ids, _NO_ID))
    return tl.minimum(passed, tl.max(tl.where(weights > 0, ids, 0)))


@triton.jit
def _score(
    raw, top, token, listed, results, row,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr,
    SPANS: tl.constexpr,
):  # fmt: skip
    chosen = tl.load(raw + token)
    total, likelier = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.int32)
    best, best_ids = _no_leaders(SPAN)
    for first in range(0, WIDTH, SPAN):
        ids, x = _span(raw, first, WIDTH, SPAN)
        total += tl.exp(x - top)
        likelier += tl.where((x > chosen) & (ids < SIZE), 1, 0)
        best, best_ids = _leaders(best, best_ids, x, ids, SIZE)
    log_total = tl.log(tl.sum(total))
    tl.store(results.logprobs + row, chosen - top - log_total)
    tl.store(results.ranks + row, 1 + tl.sum(likelier))
    for place in range(listed):
        logit, other = _first_largest(best, best_ids)
        tl.store(row_at(results.top_tokens, row) + place, other)
        tl.store(row_at(results.top_logprobs, row) + place, logit - top - log_total)
        # Only its own lane needs a new leader.
        lane_ids = other % SPAN + SPAN * tl.arange(0, SPANS)
        lane = tl.load(raw + lane_ids, lane_ids < SIZE, -_INFINITY)
        left = (lane < logit) | ((lane == logit) & (lane_ids > other))
        leader, leader_id = _first_largest(tl.where(left, lane, -_INFINITY), lane_ids)
        own = tl.arange(0, SPAN) == other % SPAN
        best, best_ids = tl.where(own, leader, best), tl.where(own, leader_id, best_ids)


@triton.jit(do_not_specialize=["parts", "edits", "most_listed"])
def sample(
    parts, logits, copies, surveys, settings, results, edits, most_listed,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr, SPANS: tl.constexpr,
):  # fmt: skip
    """Ids from SIZE up are padding. SPANS is a power of two of spans that cover a row."""
    row, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    raw, edited = row_at(logits, row), row_at(copies, row)
    mask, masked = row_at(settings.masks, row), tl.load(settings.masked + row) != 0
    token, temperature = tl.load(settings.target + row), tl.load(settings.temperature + row)
    has_edits = tl.load(settings.edit_counts + row) > 0
    listed = tl.minimum(tl.load(settings.logprobs + row), most_listed)
    raw_top, top, likeliest = _survey(
        raw, edited, mask, masked, has_edits | (temperature > 0), part, parts, WIDTH, SIZE, SPAN
    )
    tl.store(surveys.raw_tops + row * SPANS + part, raw_top)
    tl.store(surveys.tops + row * SPANS + part, top)
    tl.store(surveys.tokens + row * SPANS + part, likeliest)
    tl.debug_barrier()  # every thread has stored before one of them says so
    if tl.atomic_add(surveys.finished + row, 1, sem="acq_rel") < parts - 1:
        return
    tl.store(surveys.finished + row, 0)
    at, live = row * SPANS + tl.arange(0, SPANS), tl.arange(0, SPANS) < parts
    raw_tops = tl.load(surveys.raw_tops + at, live, -_INFINITY, cache_modifier=".cg")
    tops = tl.load(surveys.tops + at, live, -_INFINITY, cache_modifier=".cg")
    tokens = tl.load(surveys.tokens + at, live, _NO_ID, cache_modifier=".cg")
    raw_top = tl.max(raw_tops)
    top, likeliest = _first_largest(tops, tokens)
    finite = raw_top < _INFINITY
    if finite & (token == _NO_TOKEN):
        token = likeliest
        tl.debug_barrier()  # threads read what others wrote, here and below
        if has_edits:
            _edit(edited, settings, row, edits, WIDTH)
            tl.debug_barrier()
            top, token = _likeliest(edited, SIZE, SPAN)
        if tl.abs(top) == _INFINITY:
            token = tl.full([], _NO_TOKEN, tl.int32)
        elif temperature > 0:
            token = _draw(edited, top, temperature, settings, row, SIZE, SPAN)
    token = tl.where(finite & (token >= 0) & (token < WIDTH), token, _NO_TOKEN)
    tl.store(results.tokens + row, token)
    if (token != _NO_TOKEN) & (listed >= 0):
        _score(raw, raw_top, token, listed, results, row, WIDTH, SIZE, SPAN, SPANS)
