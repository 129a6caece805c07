"""The gated norm op."""

from torch import Tensor

from .....ports import Command, Norm
from ..commands import Context, NativeOp


class NativeGatedNorm(NativeOp):
    def bind(
        self, x: Tensor, gate: Tensor, norm: Norm, size: int, out: Tensor, *, gate_first: bool
    ) -> Command:
        tensors = {"x": x, "gate": gate, "weight": norm.weight, "out": out}
        numbers = {"eps": norm.eps, "size": size, "gate_first": gate_first}
        return self._named("gated_norm", tensors, numbers)


def create(context: Context) -> NativeGatedNorm:
    return NativeGatedNorm(context)
