"""A mixture of experts in float64, a token at a time."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ...domain import ClampedGate, ExpertsSpec
from ...ports import Expert, Norm, Router
from ..harness.harness import EPS32
from . import linear as linear_oracle
from .linear import Expected

# Ranks closer than this may fall either way in float32.
_MARGIN = 1e-4


def routed(x: Tensor, router: Router, spec: ExpertsSpec) -> dict[int, float] | None:
    """One normed row's experts and their weights, or None if the choice is too close to call."""
    shift = 0 if router.logit_bias is None else router.logit_bias
    powers = (router.weight.double() @ x + shift).exp()
    scores = powers / (1 + powers if spec.sigmoid else powers.sum())
    ranks = (scores if router.bias is None else scores + router.bias).tolist()
    groups = [range(at, at + spec.group_size) for at in range(0, spec.count, spec.group_size)]
    worth = [sum(sorted(ranks[each] for each in group)[-spec.group_leaders :]) for group in groups]
    kept = _best(dict(enumerate(worth)), spec.chosen_groups)
    chosen = _best({each: ranks[each] for group in kept for each in groups[group]}, spec.chosen)
    total = float(scores[chosen].sum()) if spec.normalized else 1
    if router.scales is not None:
        scores = scores * router.scales
    return {expert: float(scores[expert]) / total * spec.scale for expert in chosen} or None


def added(
    x: Tensor,
    residual: Tensor,
    routes: Sequence[dict[int, float]],
    experts: Sequence[Expert],
    norm: Norm | None,
    *,
    quantize: bool,
    eps: float,
    clamp: ClampedGate | None = None,
    gelu: bool = False,
) -> Expected:
    value = residual.cpu().double().clone()
    tolerance = torch.zeros_like(value)
    for index, expert in enumerate(experts):
        shares = torch.tensor([[route.get(index, 0.0)] for route in routes], dtype=torch.float64)
        if shares.any():
            result = _expert(x, expert, norm, quantize, eps, clamp, gelu)
            value += shares * result.value
            tolerance += shares * (result.tolerance + (eps + 64 * EPS32) * result.value.abs())
    return Expected(value, tolerance + 2 * eps * (value.abs() + residual.cpu().abs()))


def _best(ranks: dict[int, float], count: int) -> list[int]:
    order = sorted(ranks, key=ranks.__getitem__, reverse=True)
    close = len(order) > count and ranks[order[count - 1]] - ranks[order[count]] < _MARGIN
    return [] if close else order[:count]


def _expert(
    x: Tensor,
    expert: Expert,
    norm: Norm | None,
    quantize: bool,
    eps: float,
    clamp: ClampedGate | None,
    gelu: bool,
) -> Expected:
    *first, last = expert.weights(quantize=quantize)
    gate, up = (linear_oracle.layer(x, each, norm, eps) for each in (first[0], first[-1]))
    if clamp:  # g * sigmoid(alpha * g) is silu(alpha * g) / alpha
        limit, alpha = clamp.limit, clamp.alpha
        gate = Expected(gate.value.clamp(max=limit) * alpha, gate.tolerance * alpha)
        up = Expected((up.value.clamp(-limit, limit) + 1) / alpha, up.tolerance / alpha)
    inner = linear_oracle.gated(gate, up, eps, gelu=gelu)
    if expert.gate is None:
        value = up.value.clamp(min=0) ** 2
        inner = Expected(value, (up.value + up.tolerance).clamp(min=0) ** 2 - value * (1 - 2 * eps))
    result, down = linear_oracle.layer(inner.value, last, None, eps), last.values.double()
    if last.groups:
        unbiased = attrs.evolve(last, bias=None)
        down = linear_oracle.layer(torch.eye(down.shape[1]), unbiased, None, eps).value.T
    if last.scale is not None:
        down = down * last.scale[:, None]
    inherited = (inner.tolerance**2 @ down.T**2).sqrt()
    if quantize or last.scale is not None:
        # An error in the inner row tips a share of its values over to the next int8.
        step = 4 * inner.value.square().mean(1, keepdim=True).sqrt() / 127
        error = inner.tolerance.square().mean(1, keepdim=True).sqrt()
        inherited += 2 * (step * error).sqrt() * down.norm(dim=1) + step * down.abs().amax(1)
    return Expected(result.value, result.tolerance + inherited)
