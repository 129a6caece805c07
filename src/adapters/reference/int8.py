"""W8A8 arithmetic in torch."""

import math

import torch
from torch import Tensor

from ...domain.model.quantization.schemes import rotation_block
from ...ports import InputQuantization

# Weights are widened this many at a time, which bounds the temporary copy.
_SLICE = 1 << 21


def slices(values: Tensor) -> tuple[Tensor, ...]:
    return tuple(values.split(max(1, _SLICE // values.shape[1])))


def rotate(x: Tensor, block: int | None = None) -> Tensor:
    """Multiplies each block of a float32 row by the orthonormal Hadamard matrix."""
    rows, block, span = x.shape[0], block or rotation_block(x.shape[1]), 1
    while span < block:
        low, high = x.reshape(-1, 2, span).unbind(1)
        x, span = torch.stack((low + high, low - high), 1), 2 * span
    return x.reshape(rows, -1) * (1 / math.sqrt(block))


def quantize(x: Tensor, scheme: InputQuantization) -> tuple[Tensor, Tensor, Tensor]:
    """Each float32 row's whole numbers, scale and zero point, all as float32."""
    scale, zero_point = choose_scale(x, scheme)
    return to_whole(x, scale, zero_point), scale, zero_point


def choose_scale(x: Tensor, scheme: InputQuantization) -> tuple[Tensor, Tensor]:
    zero_point = x.new_full((len(x), 1), scheme.zero_point if scheme.scale is not None else 0)
    if scheme.scale is not None:
        return torch.full_like(zero_point, scheme.scale), zero_point
    if scheme.symmetric:
        return _usable(x.abs().amax(1, keepdim=True), 127), zero_point
    low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
    scale = _usable(high - low, 255)
    return scale, (-128 - low / scale).round().clamp(-128, 127)


def to_whole(x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return ((x / scale).round() + zero_point).clamp(-128, 127)


def quantize_weights(values: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated int8 rows, and the scale of each."""
    wholes, scales = [], []
    for rows in slices(values):
        whole, scale, _ = quantize(rotate(rows.float()), InputQuantization())
        wholes.append(whole.to(torch.int8))
        scales.append(scale[:, 0])
    return torch.cat(wholes), torch.cat(scales)


def exact_sums(centred: Tensor, values: Tensor) -> Tensor:
    """In float64, which holds them exactly."""
    centred = centred.double()
    return torch.cat([centred @ rows.double().T for rows in slices(values)], 1)


def _usable(span: Tensor, steps: int) -> Tensor:
    # On a GPU, torch divides by a plain number by multiplying with its reciprocal.
    scale = span / torch.full_like(span, steps)
    return scale.where(scale != 0, 1)
