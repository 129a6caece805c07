"""Sampling in plain Python floats, step by step as `SampleSettings` words it."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

import attrs

from ...ports import NO_TOKEN

# How far float32 weights and sums may move a boundary between two tokens, as a share of the total.
BLUR = 2e-5


@attrs.frozen(kw_only=True)
class Row:
    """One row's settings."""

    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    uniform: float = 0.5
    top_k: int = 0
    logprobs: int = -1
    target: int = NO_TOKEN
    allowed: Collection[int] | None = None
    edits: Mapping[int, tuple[float, float]] = attrs.Factory(dict)
    """Each token's penalty and bias."""


def shares(logits: Sequence[float], row: Row) -> dict[int, float]:
    """The probability of each token that is kept, in order of id."""
    edited = dict(enumerate(logits))
    for token, (penalty, bias) in row.edits.items():
        logit = edited[token]
        edited[token] = (logit / penalty if logit > 0 else logit * penalty) + bias
    allowed = edited if row.allowed is None else set(row.allowed)
    edited = {t: logit for t, logit in edited.items() if t in allowed and logit > -math.inf}
    if not edited:
        return {}
    best = max(edited, key=edited.__getitem__)
    if row.temperature == 0:
        return {best: 1.0}
    weights = {t: math.exp((x - edited[best]) / row.temperature) for t, x in edited.items()}
    ranked = sorted((w for w in weights.values() if w >= row.min_p and w > 0), reverse=True)
    if 0 < row.top_k < len(ranked):
        ranked = [weight for weight in ranked if weight >= ranked[row.top_k - 1]]
    cut = ranked[-1]
    if row.top_p < 1:
        running = list(itertools.accumulate(ranked))
        cut = next(w for w, s in zip(ranked, running, strict=True) if s >= row.top_p * running[-1])
    total = math.fsum(weight for weight in ranked if weight >= cut)
    return {token: weight / total for token, weight in weights.items() if weight >= cut}


def acceptable(logits: Sequence[float], row: Row) -> set[int]:
    """One token, or its neighbours too where `uniform` falls on a boundary."""
    if row.target != NO_TOKEN:
        return {row.target}
    kept = shares(logits, row)
    ends = zip(kept, itertools.accumulate(kept.values()), strict=True)
    hit = {token for token, end in ends if end - kept[token] - BLUR <= row.uniform <= end + BLUR}
    return hit or {NO_TOKEN}


def telling_draws(logits: Sequence[float], row: Row) -> list[float]:
    """Both ends, and both sides of two boundaries, which any wrong cut or weight would move."""
    ends = list(itertools.accumulate(shares(logits, row).values()))
    nearest = [min(ends, key=lambda end: abs(end - share)) for share in (0.3, 0.8)]
    draws = [end + side * 3 * BLUR for end in nearest for side in (-1, 1)]
    return [0.0, 1 - 2**-24, *(draw for draw in draws if 0 < draw < 1)]
