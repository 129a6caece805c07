"""Rotation, the cache formats and attention in float64."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ...domain import AttentionSpec
from ...ports import LayerCache
from ..harness.harness import EPS32
from .linear import Expected


def rotated(heads: Tensor, angles: Tensor, eps: float) -> Expected:
    """`heads` is float64 [tokens, heads, size], and `angles` holds each token's row of rope."""
    pairs = torch.complex(*heads.chunk(2, -1))
    turned = pairs * torch.complex(*angles.double()[:, None].chunk(2, -1))
    tolerance = (2 * eps + 8 * EPS32) * pairs.abs().repeat(1, 1, 2)
    return Expected(torch.cat((turned.real, turned.imag), -1), tolerance + eps * 2**-14)


def encoded(cache: LayerCache, name: str, heads: Tensor) -> dict[str, Tensor]:
    """What the planes of `name`, key or value, hold for these float32 heads."""
    dtype = cache.planes[name].dtype
    if dtype != torch.int8:
        return {name: (heads / _scale(cache, name)).to(dtype)}
    scale = heads.abs().amax(-1, keepdim=True) / 127
    return {name: (heads / scale).round().to(dtype), f"{name}_scale": scale}


def decoded(cache: LayerCache, name: str, planes: Mapping[str, Tensor]) -> Tensor:
    values = planes[name].float().double()
    if planes[name].dtype == torch.int8:
        return values * planes[f"{name}_scale"]
    return values * _scale(cache, name)


def stored(cache: LayerCache, name: str, heads: Expected) -> Expected:
    """What a reader should find: the nearest value of the format, so within half a step."""
    value, slack = heads.value, heads.tolerance + 4 * EPS32 * heads.value.abs()
    dtype, scale = cache.planes[name].dtype, _scale(cache, name)
    if dtype == torch.int8:
        step = (value.abs() + slack).amax(-1, keepdim=True) / 127
    else:
        info = torch.finfo(dtype)
        value = value.clamp(-info.max * scale, info.max * scale)
        binade = ((value.abs() + slack) / scale).clamp(min=info.tiny).log2().floor()
        step = 2**binade * info.eps * scale
    return Expected(value, step / 2 + slack)


def attended(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    spec: AttentionSpec,
    eps: float,
    horizons: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Expected:
    """One sequence. `q` is [queries, heads * size], for the last of its [length, heads, size]."""
    q = q.cpu().double().unflatten(1, (spec.heads, -1)).transpose(0, 1) * spec.scale
    group = spec.heads // spec.kv_heads
    k, v = (each.double().repeat_interleave(group, 1).transpose(0, 1) for each in (keys, values))
    distance = torch.arange(len(keys))[-q.shape[1] :, None] - torch.arange(len(keys))
    reached = distance >= 0 if horizons is None else torch.arange(len(keys)) <= horizons[:, None]
    visible = reached & (distance < (spec.window or len(keys)))
    scores = q @ k.mT if spec.softcap is None else (q @ k.mT / spec.softcap).tanh() * spec.softcap
    scores = scores.where(visible, -math.inf)
    weights = scores.softmax(-1)
    if sinks is not None:  # the keys share what the sink leaves
        weights *= (scores.logsumexp(-1, True) - sinks.cpu().double()[:, None, None]).sigmoid()
    out = weights @ v
    # An error in a score is a relative error in its weight. 16-bit ones add up as a random walk.
    walk = 1 + (q**2 @ k.mT**2).amax(-1, keepdim=True).sqrt()
    summed = 1 + (q.abs() @ k.mT.abs()).amax(-1, keepdim=True)
    spread = (weights**2 @ v**2).sqrt() + out.abs() * weights.norm(dim=-1, keepdim=True)
    tolerance = 2 * eps * (walk * spread + out.abs()) + 8 * EPS32 * summed * (weights @ v.abs())
    tolerance += eps * 2**-8  # weights too small for the dtype
    return Expected(*(each.transpose(0, 1).flatten(1) for each in (out, tolerance)))


def _scale(cache: LayerCache, name: str) -> float:
    return cache.key_scale if name == "key" else cache.value_scale
