"""The sigmoid product op."""

from torch import Tensor

from .....ports import Command
from ..commands import Context, NativeOp


class NativeSigmoidProduct(NativeOp):
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        return self._named("sigmoid_product", {"gate": gate, "x": x, "out": out}, {})


def create(context: Context) -> NativeSigmoidProduct:
    return NativeSigmoidProduct(context)
