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
_CODE_SPREAD = 40
# By the end of a name. Scales that are a byte hold 2 ** -7, or 1 beside a global scale.
_CONSTANTS = {
    "norm.weight": 1.0,
    "layer_scalar": 1.0,
    "weight_scale": _SPREAD / _CODE_SPREAD,
    ".scales": _SPREAD / _CODE_SPREAD,
    "proj_scales": _SPREAD / _CODE_SPREAD,
    "weight_global_scale": 128.0,
    "input_scale": 0.05,
}
_BYTE_SCALES = {DType.UINT8: 120, DType.FP8_E4M3: 1}


class DummyCheckpoint:
    names: tuple[str, ...] = ()

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pool = torch.randn(_POOL, generator=self._generator())
        self._repeated: dict[DType, Tensor] = {}

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if name.endswith("zero_point") and dtype is DType.INT8:
            return torch.zeros(shape, dtype=torch.int8)
        for suffix, value in _CONSTANTS.items():
            if name.endswith(suffix):
                return torch.full(shape, _BYTE_SCALES.get(dtype, value)).to(torch_dtype(dtype))
        start = -zlib.crc32(name.encode()) % _POOL
        end = start + math.prod(shape)
        if len(self._repeated.get(dtype, ())) < end:
            self._repeated[dtype] = self._values(dtype).repeat(end // _POOL + 1)
        tensor = self._repeated[dtype][start:end].view(shape)
        # ggml's blocks hold their scales too, which these bytes keep small and finite.
        return tensor & 15 if dtype is DType.UINT8 and name.endswith(".weight") else tensor

    def _generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self._seed)

    def _values(self, dtype: DType) -> Tensor:
        if dtype in (DType.INT32, DType.UINT8):  # packed codes, for which any bits will do
            bits = torch.randint(1 << 32, (_POOL,), generator=self._generator())
            return bits.to(torch_dtype(dtype))
        if dtype in (DType.INT8, DType.FP8_E4M3):
            return (self._pool * _CODE_SPREAD).clamp(-127, 127).to(torch_dtype(dtype))
        return (self._pool * _SPREAD).to(torch_dtype(dtype))
