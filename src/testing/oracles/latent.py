"""Latent attention in float64, with every head's keys and values written out."""

import math

import torch
from torch import Tensor

from ...domain import LatentSpec
from ...ports import LayerNorm
from ..harness.harness import EPS32
from . import attention as attention_oracle
from .linear import Expected


def turned(heads: Tensor, angles: Tensor, part: slice, interleaved: bool, eps: float) -> Expected:
    """[tokens, heads, size], with `part` of each head rotated and the rest as it was."""
    value, tolerance = heads.double().clone(), torch.zeros(heads.shape, dtype=torch.float64)
    columns = torch.arange(heads.shape[-1])[part]
    if interleaved:
        columns = torch.cat((columns[0::2], columns[1::2]))
    rotated = attention_oracle.rotated(value[..., columns], angles, eps)
    value[..., columns], tolerance[..., columns] = rotated
    return Expected(value, tolerance)


def layer_normed(x: Tensor, norm: LayerNorm) -> Tensor:
    centred = x.double() - x.double().mean(-1, keepdim=True)
    standard = centred / (centred.square().mean(-1, keepdim=True) + norm.eps).sqrt()
    return standard * norm.weight.cpu() + norm.bias.cpu()


def attended(
    q: Tensor,
    latents: Tensor,
    rotaries: Tensor,
    visible: Tensor,
    expansion: Tensor,
    spec: LatentSpec,
    eps: float,
) -> Expected:
    """One sequence's [queries, heads * size] over its [length, size], as `visible` allows."""
    q = q.cpu().double().unflatten(1, (spec.heads, -1)).transpose(0, 1) * spec.scale
    by_head = expansion.cpu().double().unflatten(0, (spec.heads, -1))
    to_key, to_value = by_head.split([spec.key_size, spec.value_size], 1)
    keys = torch.cat((latents @ to_key.mT, rotaries.expand(spec.heads, -1, -1)), -1)
    values = latents @ to_value.mT
    weights = (q @ keys.mT).where(visible, -math.inf).softmax(-1)
    out = weights @ values
    # A kernel may round the queries once the expansion is in them, and the mix of latents.
    plain, rotated = q.split([spec.key_size, spec.rotary_size], -1)
    squares = (plain @ to_key) ** 2 @ latents.T**2 + rotated**2 @ rotaries.T**2
    sizes = plain.abs() @ to_key.abs() @ latents.T.abs() + rotated.abs() @ rotaries.T.abs()
    walk, summed = 1 + squares.amax(-1, keepdim=True).sqrt(), 1 + sizes.amax(-1, keepdim=True)
    spread = (weights**2 @ values**2).sqrt() + out.abs() * weights.norm(dim=-1, keepdim=True)
    mix = (weights @ latents**2 @ to_value.mT**2).sqrt()
    tolerance = 2 * eps * (walk * spread + mix + out.abs())
    tolerance += EPS32 * (summed * spread + 8 * weights @ latents.abs() @ to_value.mT.abs())
    return Expected(*(each.transpose(0, 1).flatten(1) for each in (out, tolerance)))


def index_scores(q: Tensor, weights: Tensor, keys: Tensor, eps: float) -> Expected:
    """One token's [heads * size] and [heads], against [length, size]."""
    q, weights = q.cpu().double().view(len(weights), -1), weights.cpu().double()
    scores = weights @ (q @ keys.T).clamp(min=0)
    # A kernel may round the keys to the queries' dtype.
    walk = (weights**2 @ q**2 @ keys.T**2).sqrt()
    return Expected(scores, 2 * eps * walk + 8 * EPS32 * (weights.abs() @ q.abs() @ keys.T.abs()))
