"""The GELU product op."""

from torch import Tensor

from .....ports import Command
from ..commands import Context, NativeOp


class NativeGeluProduct(NativeOp):
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        return self._named("gelu_product", {"gate": gate, "x": x, "out": out}, {})


def create(context: Context) -> NativeGeluProduct:
    return NativeGeluProduct(context)
