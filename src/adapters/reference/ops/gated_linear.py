"""The gated linear op in torch."""

from collections.abc import Callable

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
from ..command import HostCommand, leading, rms_norm
from ..layers import own_weight, pack_layers


@attrs.frozen
class ReferenceGatedLinear:
    _device: torch.device
    _activation: Callable[[Tensor], Tensor] = torch.nn.functional.silu

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return pack_layers((gate, up), self._device, gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        gate, up = own_weight(weight, gated=True).layers
        check_linear(x, weight, out, norm)

        def run(shape: StepShape) -> None:
            if shape.tokens:
                normed = rms_norm(leading(x, shape.tokens).float(), norm)
                leading(out, shape.tokens).copy_(self._activation(gate(normed)) * up(normed))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceGatedLinear:
    return ReferenceGatedLinear(runtime.device.torch_device)
