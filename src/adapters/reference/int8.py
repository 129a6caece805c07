"""W8A8 arithmetic in torch."""

import math

import torch
from torch import Tensor

from ...domain.quantization import rotation_block
from ...ports import InputQuantization


def rotate(x: Tensor) -> Tensor:
    """Multiplies each block of a float32 row by the orthonormal Hadamard matrix."""
    rows, block, span = x.shape[0], rotation_block(x.shape[1]), 1
    while span < block:
        low, high = x.reshape(-1, 2, span).unbind(1)
        x, span = torch.stack((low + high, low - high), 1), 2 * span
    return x.reshape(rows, -1) * (1 / math.sqrt(block))


def quantize(x: Tensor, scheme: InputQuantization) -> tuple[Tensor, Tensor, Tensor]:
    """Each float32 row's whole numbers, scale and zero point, all as float32."""
    zero_point = x.new_full((len(x), 1), scheme.zero_point if scheme.scale is not None else 0)
    if scheme.scale is not None:
        scale = torch.full_like(zero_point, scheme.scale)
    elif scheme.symmetric:
        scale = _usable(x.abs().amax(1, keepdim=True), 127)
    else:
        low, high = x.amin(1, keepdim=True).clamp(max=0), x.amax(1, keepdim=True).clamp(min=0)
        scale = _usable(high - low, 255)
        zero_point = (-128 - low / scale).round().clamp(-128, 127)
    return ((x / scale).round() + zero_point).clamp(-128, 127), scale, zero_point


def _usable(span: Tensor, steps: int) -> Tensor:
    # On a GPU, torch divides by a plain number by multiplying with its reciprocal.
    scale = span / torch.full_like(span, steps)
    return scale.where(scale != 0, 1)
