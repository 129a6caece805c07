"""Clamping to bounds that the checkpoint holds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from ....domain.dtypes import DType
from ....ports import StepShape
from ...loading.weights import WeightLoader
from ..binding import Bind
from .rows import RowOp

if TYPE_CHECKING:
    from torch import Tensor


@attrs.define(kw_only=True, eq=False)
class Clamp(RowOp):
    """Between the tensors `NAME_min` and `NAME_max`."""

    takes_residual = False

    name: str

    def load(self, weights: WeightLoader) -> Bind:
        low, high = (
            weights.tensors.number(f"{self.name}_{end}", DType.FLOAT32) for end in ("min", "max")
        )
        return lambda binding: [_Clamping(binding[self.inputs[0]], low, high, binding[self])]


@attrs.frozen(eq=False)
class _Clamping:
    """It is exact, so torch's own serves every device."""

    _x: Tensor
    _low: float
    _high: float
    _out: Tensor

    def run(self, shape: StepShape) -> None:
        import torch

        torch.clamp(self._x[: shape.tokens], self._low, self._high, out=self._out[: shape.tokens])
