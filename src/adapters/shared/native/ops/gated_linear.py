"""The gated linear op."""

from torch import Tensor

from .....ports import (
    Command,
    Norm,
    PackedWeight,
    Weight,
)
from .._kernels import Activation
from ..commands import Context, NativeOp


class NativeGatedLinear(NativeOp):
    def __init__(self, context: Context, activation: Activation) -> None:
        super().__init__(context)
        self._activation = activation

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return self.packer.pack((gate, up), gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        layers = self._ours(weight, gated=True).layers
        return self._command(
            self.executor.linear(layers, self._activation, x, out, norm, None, None)
        )


def create(context: Context) -> NativeGatedLinear:
    return NativeGatedLinear(context, Activation.SILU)
