"""The linear ops in float64, which holds every int8 sum exactly.

Each result comes with the error that the activations' dtype and float32 sums account for.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...domain.model.groups import INPUT_GROUP, Subscales
from ...ports import Groups, InputQuantization, Norm, Weight
from ..harness.harness import EPS32


class Expected(NamedTuple):
    value: Tensor
    tolerance: Tensor


class _Quantized(NamedTuple):
    centred: Tensor
    scale: Tensor
    undecided: Tensor
    """1 where the value is so near a tie that earlier rounding may tip it either way."""


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    x = x.cpu().double()
    if norm is None:
        return x
    return x * ((x * x).mean(-1, keepdim=True) + norm.eps) ** -0.5 * norm.weight.cpu().double()


def layer(x: Tensor, weight: Weight, norm: Norm | None, eps: float) -> Expected:
    x, values = normed(x, norm), weight.values.double()
    bias = torch.zeros(1) if weight.bias is None else weight.bias.double()
    if weight.groups:
        product, error = _grouped_matmul(x, weight.values, weight.groups, eps)
    elif weight.scale is None and not weight.quantize:
        product = x @ values.T
        # Rounding the normed input adds up like a random walk.
        error = 2 * eps * (x**2 @ values.T**2).sqrt() + 8 * EPS32 * (x.abs() @ values.abs().T)
    else:
        rounded_early = norm is not None or weight.quantize
        product, error = _int8_matmul(x, weight, eps if rounded_early else 0)
    value = product + bias
    error += 4 * EPS32 * (product.abs() + bias.abs())
    return Expected(value, error + _ulp(value.abs() + error, eps))


def added(result: Expected, residual: Tensor, eps: float) -> Expected:
    value = result.value + residual.cpu().double()
    return Expected(value, result.tolerance + _ulp(value.abs() + result.tolerance, eps))


def gated(gate: Expected, up: Expected, eps: float, *, gelu: bool = False) -> Expected:
    g = gate.value
    if gelu:
        active = g * (1 + (math.sqrt(2 / math.pi) * (g + 0.044715 * g**3)).tanh()) / 2
        # 1 + tanh cancels, in a kernel that computes it as it is written.
        slack = 1.13 * gate.tolerance + 2 * EPS32 * g.abs()
    else:
        active, slack = g / (1 + (-g).exp()), 1.1 * gate.tolerance  # each one's steepest slope
    value = active * up.value
    inherited = slack * (up.value.abs() + up.tolerance) + active.abs() * up.tolerance
    return Expected(value, inherited + 2 * _ulp(value.abs() + inherited, eps + 8 * EPS32))


def _ulp(value: Tensor, eps: float) -> Tensor:
    return eps * (value.abs() + torch.finfo(torch.float16).tiny)


def _int8_matmul(x: Tensor, weight: Weight, input_eps: float) -> tuple[Tensor, Tensor]:
    values = weight.values.double()
    if weight.scale is None:
        x, w = _rotated(x), _quantized(_rotated(values), InputQuantization(), 0)
    else:
        w = _Quantized(values, weight.scale.double()[:, None], torch.zeros_like(values))
    a = _quantized(x, weight.inputs, input_eps)
    scale = a.scale * w.scale.T
    product = a.centred @ w.centred.T * scale
    tipped = torch.minimum(
        a.undecided @ w.centred.abs().T, 3 * (a.undecided @ w.centred.T**2).sqrt()
    )
    tipped += a.centred.abs() @ w.undecided.T
    return product, tipped * scale + (2 * input_eps + 8 * EPS32) * product.abs()


def dequantized(codes: Tensor, groups: Groups) -> tuple[Tensor, Tensor]:
    """Each weight, and the size of the terms that it is the difference of."""
    form, columns = groups.format, torch.arange(codes.shape[1])

    def spread(tensor: Tensor | None, span: int) -> Tensor:
        return torch.ones(1) if tensor is None else tensor.double()[:, columns // span]

    if form.fp8:
        levels = codes.view(torch.float8_e4m3fn).double()
    else:
        levels = torch.tensor(form.levels or range(-form.zero, 256)).double()[codes.long()]
    small = groups.subscales
    if small is not None:
        kind = {Subscales.INT8: torch.int8, Subscales.E4M3: torch.float8_e4m3fn}
        small = (
            small.view(kind[form.subscales])
            if form.subscales in kind
            else 2 ** (small.double() - 128)
        )
    scale = spread(groups.scales, form.block) * spread(small, form.group)
    offset = spread(groups.subminimums, form.group) * bool(form.offsets)
    offset = offset * (spread(groups.minimums, form.block) if form.has_minimums else scale)
    return scale * levels - offset, (scale * levels).abs() + offset.abs()


def _grouped_matmul(x: Tensor, codes: Tensor, groups: Groups, eps: float) -> tuple[Tensor, Tensor]:
    """The tolerance is a random walk's, of whatever rounding the port allows the inputs."""
    x = x if groups.order is None else x[:, groups.order]
    x, (values, sizes) = _rotated(x) if groups.rotated else x, dequantized(codes, groups)
    steps = torch.zeros_like(x)
    if not groups.format.fp8:
        peaks = [run.abs().amax(1, keepdim=True).expand_as(run) for run in x.split(INPUT_GROUP, 1)]
        steps = torch.cat(peaks, 1) / 127
    elif groups.fp8_inputs and eps > EPS32:
        steps = x.abs() / 8
    walk = (steps**2 @ values.T**2 / 12).sqrt()
    error = 6 * walk + 3 * eps * (x**2 @ sizes.T**2).sqrt() + 8 * EPS32 * (x.abs() @ sizes.T)
    return x @ values.T, error


def _rotated(x: Tensor) -> Tensor:
    block = max(size for size in (1, 2, 4, 8, 16, 32, 64) if x.shape[1] % size == 0)
    signs = [[(-1) ** (i & j).bit_count() for j in range(block)] for i in range(block)]
    hadamard = torch.tensor(signs, dtype=torch.float64).div(block**0.5)
    return (x.reshape(-1, block) @ hadamard).view(x.shape)


def _quantized(x: Tensor, scheme: InputQuantization, eps: float) -> _Quantized:
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    zero_point = torch.zeros_like(low)
    if scheme.scale is not None:
        scale, zero_point = torch.full_like(low, scheme.scale), zero_point + scheme.zero_point
    else:
        scale = torch.maximum(high, -low) / 127 if scheme.symmetric else (high - low) / 255
        scale[scale == 0] = 1
        if not scheme.symmetric:
            zero_point = (-128 - low / scale).round()
    steps = x / scale
    margin = 2 * eps * steps.abs() + 1024 * EPS32
    undecided = (steps - steps.floor() - 0.5).abs() <= margin
    whole = (steps.round() + zero_point).clamp(-128, 127)
    return _Quantized(whole - zero_point, scale, undecided.double())
