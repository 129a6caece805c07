"""The linear op."""

from collections.abc import Sequence

import attrs
from torch import Tensor

from .....ports import Command, Norm, PackedWeight, Weight, check_linear
from ..launch import rows_command
from ..matmul import Epilogue
from ..packing import pack, panels_of
from ..panel import bind_panel
from ..target import Target


@attrs.frozen
class TritonLinear:
    _target: Target

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return pack(self._target, parts, gated=False)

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
        panels = panels_of(weight, gated=False)
        check_linear(x, weight, out, norm, residual, rows)
        capacity = min(
            len(t) for t in (x if rows is None else rows, out, residual) if t is not None
        )
        steps, start = [], 0
        for panel in panels:
            place = (slice(capacity), slice(start, start + len(panel.values)))
            epilogue = Epilogue(out[place], None if residual is None else residual[place])
            steps += bind_panel(self._target, x, panel, epilogue, norm, rows)
            start += len(panel.values)
        return rows_command(steps, capacity, selects=rows is not None)


def create(target: Target) -> TritonLinear:
    return TritonLinear(target)
