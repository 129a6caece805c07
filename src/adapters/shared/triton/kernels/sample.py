"""Sampling from float32 [rows, WIDTH] logits, with no sort.

One program takes a row, SPAN logits at a time. It edits a copy, and then finds the top-k and top-p
cuts by bisection, in a few passes over a row that the L2 cache holds. Each pass reduces across
threads only at its end.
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
def _copy_allowed(raw, edited, mask, masked, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """Gives the highest raw logit, and whether all are finite."""
    top, broken = tl.full([SPAN], -_INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)
    for first in range(0, WIDTH, SPAN):
        ids, x = _span(raw, first, WIDTH, SPAN)
        top = tl.maximum(top, x)
        broken |= tl.where((tl.abs(x) < _INFINITY) | (ids >= WIDTH), 0, 1)
        if masked != 0:
            words = tl.load(mask + ids // 32, ids < WIDTH, 0)
            x = tl.where((words >> (ids % 32)) & 1 != 0, x, -_INFINITY)
        tl.store(edited + ids, x, ids < WIDTH)
    return tl.max(top), tl.max(broken) == 0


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
def _likeliest(logits, below, after, SIZE: tl.constexpr, SPAN: tl.constexpr):
    """The logit and id that follow (`below`, `after`), by falling logit and then rising id."""
    best, best_ids = tl.full([SPAN], -_INFINITY, tl.float32), tl.zeros([SPAN], tl.int32)
    for first in range(0, SIZE, SPAN):
        ids, x = _span(logits, first, SIZE, SPAN)
        better = (x > best) & ((x < below) | ((x == below) & (ids > after)))
        best, best_ids = tl.where(better, x, best), tl.where(better, ids, best_ids)
    top = tl.max(best)
    return top, tl.min(tl.where(best == top, best_ids, _NO_ID))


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
):  # fmt: skip
    chosen = tl.load(raw + token)
    total, likelier = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.int32)
    for first in range(0, WIDTH, SPAN):
        ids, x = _span(raw, first, WIDTH, SPAN)
        total += tl.exp(x - top)
        likelier += tl.where((x > chosen) & (ids < SIZE), 1, 0)
    log_total = tl.log(tl.sum(total))
    tl.store(results.logprobs + row, chosen - top - log_total)
    tl.store(results.ranks + row, 1 + tl.sum(likelier))
    logit, other = top, -1
    for place in range(listed):
        logit, other = _likeliest(raw, logit, other, SIZE, SPAN)
        tl.store(row_at(results.top_tokens, row) + place, other)
        tl.store(row_at(results.top_logprobs, row) + place, logit - top - log_total)


@triton.jit(do_not_specialize=["edits", "most_listed"])
def sample(
    logits, copies, settings, results, edits, most_listed,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    """Ids from SIZE up are padding."""
    row = tl.program_id(0)
    raw, edited = row_at(logits, row), row_at(copies, row)
    mask, masked = row_at(settings.masks, row), tl.load(settings.masked + row)
    raw_top, finite = _copy_allowed(raw, edited, mask, masked, WIDTH, SPAN)
    token = tl.load(settings.target + row)
    if finite & (token == _NO_TOKEN):
        tl.debug_barrier()  # threads read what others wrote, here and below
        _edit(edited, settings, row, edits, WIDTH)
        tl.debug_barrier()
        top, token = _likeliest(edited, _INFINITY, -1, SIZE, SPAN)
        temperature = tl.load(settings.temperature + row)
        if tl.abs(top) == _INFINITY:
            token = tl.full([], _NO_TOKEN, tl.int32)
        elif temperature > 0:
            token = _draw(edited, top, temperature, settings, row, SIZE, SPAN)
    token = tl.where(finite & (token >= 0) & (token < WIDTH), token, _NO_TOKEN)
    tl.store(results.tokens + row, token)
    listed = tl.minimum(tl.load(settings.logprobs + row), most_listed)
    if (token != _NO_TOKEN) & (listed >= 0):
        _score(raw, raw_top, token, listed, results, row, WIDTH, SIZE, SPAN)
