"""The int8 sums op."""

from torch import Tensor

from .....domain.errors import HexinferError
from .....ports import (
    Command,
    PackedWeight,
    Weight,
)
from .....ports.ops.checks import FOREIGN_WEIGHT
from ..commands import Context, NativeOp
from ..packing import Layer, Share


class NativeInt8Sums(NativeOp):
    def pack(self, whole: Weight, inputs: range) -> PackedWeight:
        return self.packer.pack_share(whole, inputs)

    def extremes(self, x: Tensor, weight: PackedWeight, out: Tensor) -> Command:
        return self._command(self.executor.extremes(self._layer(weight), x, out))

    def sums(self, x: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor) -> Command:
        return self._command(self.executor.sums(self._layer(weight), x, extremes, out))

    def finish(
        self,
        sums: Tensor,
        weight: PackedWeight,
        extremes: Tensor,
        out: Tensor,
        *,
        residual: Tensor | None = None,
    ) -> Command:
        layer = self._layer(weight)
        return self._command(self.executor.finish(layer, sums, extremes, out, residual))

    def _layer(self, weight: PackedWeight) -> Layer:
        if not isinstance(weight, Share):
            raise HexinferError(FOREIGN_WEIGHT)
        return self._ours(weight.packed, gated=False).layers[0]


def create(context: Context) -> NativeInt8Sums:
    return NativeInt8Sums(context)
