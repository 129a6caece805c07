"""An RMS norm that no linear op takes in: one after a layer, or over all of its heads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ..program import Command
from .checks import check_norm, check_rows
from .linear import Norm
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


class RMSNormOp(Protocol):
    def bind(
        self, x: Tensor, norm: Norm, out: Tensor, *, residual: Tensor | None = None
    ) -> Command:
        """`out = norm(x) + residual`, on `shape.tokens` rows. `out` may be either input."""


RMS_NORM = OpName[RMSNormOp]("rms_norm")


def check_rms_norm(x: Tensor, norm: Norm, out: Tensor, residual: Tensor | None) -> None:
    check_rows(x, out, residual)
    check_norm("norm", norm, out.shape[1])
