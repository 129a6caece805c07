"""The RMS norm op."""

from torch import Tensor

from .....ports import (
    Command,
    Norm,
)
from ..commands import Context, NativeOp


class NativeRMSNorm(NativeOp):
    def bind(
        self, x: Tensor, norm: Norm, out: Tensor, *, residual: Tensor | None = None
    ) -> Command:
        tensors = {"x": x, "weight": norm.weight, "out": out, "residual": residual}
        return self._named("rms_norm", tensors, {"eps": norm.eps})


def create(context: Context) -> NativeRMSNorm:
    return NativeRMSNorm(context)
