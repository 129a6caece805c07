"""The LoRA op."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .....domain.dtypes import DType
from .....ports import Command, Norm
from .....ports.ops.lora import LoraWeights
from .....ports.tensors import torch_dtype
from ..commands import Context, NativeOp


class NativeLora(NativeOp):
    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        taken = self.packer.arena.take(math.prod(shape) * dtype.size)
        return taken.view(torch_dtype(dtype)).view(*shape)

    def bind(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
    ) -> Command:
        return self._bind({"x": x, "slots": slots, "base": out}, weights, norm, gelu=False)

    def bind_gated(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        base: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
    ) -> Command:
        tensors = {"x": x, "slots": slots, "base": base, "gated": out}
        return self._bind(tensors, weights, norm, gelu=gelu)

    def _bind(
        self, tensors: dict[str, Tensor], weights: LoraWeights, norm: Norm | None, *, gelu: bool
    ) -> Command:
        tensors |= {"a": weights.a, "b": weights.b, "ranks": weights.ranks}
        tensors["outputs"] = torch.tensor(weights.outputs, dtype=torch.int32)
        numbers = {"eps": norm.eps if norm else None, "gelu": gelu}
        return self._named("lora", {**tensors, "norm": norm.weight if norm else None}, numbers)


def create(context: Context) -> NativeLora:
    return NativeLora(context)
