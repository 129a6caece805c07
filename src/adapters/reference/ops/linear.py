"""The linear op in torch."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ....ports import (
    Command,
    Norm,
    PackedWeight,
    Runtime,
    StepShape,
    Weight,
    check_linear,
)
from ..command import HostCommand, indices, leading, rms_norm
from ..layers import own_weight, pack_layers


@attrs.frozen
class ReferenceLinear:
    _device: torch.device

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return pack_layers(parts, self._device, gated=False)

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
        layers = own_weight(weight, gated=False).layers
        check_linear(x, weight, out, norm, residual, rows)

        def run(shape: StepShape) -> None:
            if rows is None:
                chosen = leading(x, shape.tokens)
            else:
                chosen = x[indices("A selected row", leading(rows, shape.samples), len(x))]
            if count := len(chosen):
                normed = rms_norm(chosen.float(), norm)
                y = torch.cat([layer(normed) for layer in layers], 1)
                leading(out, count).copy_(y if residual is None else y + leading(residual, count))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceLinear:
    return ReferenceLinear(runtime.device.torch_device)
