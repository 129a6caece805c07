"""Tensors and types, in the form that the kernels take them.

Triton has a tuple of its own, which hides any field named `values` or `type`.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from ....ports import Norm


class Matrix(NamedTuple):
    data: Tensor
    stride: int


def matrix(tensor: Tensor | None) -> Matrix | None:
    return None if tensor is None else Matrix(tensor, tensor.stride(0))


class Gains(NamedTuple):
    data: Tensor
    eps: float


def gains(norm: Norm | None) -> Gains | None:
    return None if norm is None else Gains(norm.weight, float(norm.eps))


def triton_dtype(dtype: torch.dtype) -> object:
    return getattr(tl, str(dtype).removeprefix("torch."))
