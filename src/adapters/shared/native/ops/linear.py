"""The linear op."""

from collections.abc import Sequence

from torch import Tensor

from .....ports import (
    Command,
    Norm,
    PackedWeight,
    Weight,
)
from ..commands import Context, NativeOp


class NativeLinear(NativeOp):
    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return self.packer.pack(parts, gated=False)

    def bind(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Command:
        layers = self._ours(weight, gated=False).layers
        return self._command(self.executor.linear(layers, None, x, out, norm, residual, rows))


def create(context: Context) -> NativeLinear:
    return NativeLinear(context)
