"""Seeded random weights, for timing a model's shape without having the model."""

import math
import zlib

import torch
from torch import Tensor

from ...domain.dtypes import DType
from ...ports.tensors import torch_dtype

# Tensors are views of one pool of numbers, repeated, which is far quicker than drawing billions.
# It is a prime long, so that rows do not repeat.
_POOL = 1_048_573
_SPREAD = 0.02
_INT8_SPREAD = 40


class DummyCheckpoint:
    names: tuple[str, ...] = ()

    def __init__(self, seed: int) -> None:
        self._pool = torch.randn(_POOL, generator=torch.Generator().manual_seed(seed))
        self._repeated: dict[DType, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        constants = {
            "norm.weight": 1.0,
            "weight_scale": _SPREAD / _INT8_SPREAD,
            "input_scale": 0.05,
            "zero_point": 0,
        }
        for suffix, value in constants.items():
            if name.endswith(suffix):
                return torch.full(shape, value, dtype=torch_dtype(dtype))
        start = -zlib.crc32(name.encode()) % _POOL
        end = start + math.prod(shape)
        if len(self._repeated.get(dtype, ())) < end:
            int8, pool = dtype is DType.INT8, self._pool
            scaled = (pool * _INT8_SPREAD).clamp(-127, 127) if int8 else pool * _SPREAD
            self._repeated[dtype] = scaled.to(torch_dtype(dtype)).repeat(end // _POOL + 1)
        return self._repeated[dtype][start:end].view(shape)
