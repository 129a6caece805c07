"""The gated linear op."""

import attrs
import torch
from torch import Tensor

from .....ports import Command, Norm, PackedWeight, Weight, check_linear
from ..launch import rows_command
from ..matmul import Epilogue
from ..packing import pack, panels_of
from ..panel import bind_panel
from ..target import Target


@attrs.frozen
class TritonGatedLinear:
    _target: Target
    _gelu: bool = False

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return pack(self._target, (gate, up), gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        panels = panels_of(weight, gated=True)
        check_linear(x, weight, out, norm)
        target, out = self._target, out[: len(x)]
        if len(panels) == 1:
            return rows_command(
                bind_panel(target, x, panels[0], Epilogue(out, gelu=self._gelu), norm), len(out)
            )
        gate = target.scratch("gate", out.shape, torch.float32)
        steps = bind_panel(target, x, panels[0], Epilogue(gate), norm)
        steps += bind_panel(target, x, panels[1], Epilogue(out, gate=gate, gelu=self._gelu), norm)
        return rows_command(steps, len(out))


def create(target: Target) -> TritonGatedLinear:
    return TritonGatedLinear(target)
