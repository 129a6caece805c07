"""The LoRA op in torch."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.model.lora import panels_of
from ....ports import Command, Device, Norm, Runtime, StepShape
from ....ports.ops.lora import NO_LORA, LoraWeights, check_lora
from ..command import HostCommand, indices, leading, rms_norm


@attrs.frozen
class ReferenceLora:
    _device: Device

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._device.zeros(shape, dtype)

    def bind(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
    ) -> Command:
        check_lora(x, weights, slots, out, norm)

        def run(shape: StepShape) -> None:
            leading(out, shape.tokens).copy_(_adapted(x, weights, slots, out, norm, shape.tokens))

        return HostCommand(run)

    def bind_gated(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        base: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
    ) -> Command:
        check_lora(x, weights, slots, base, norm, out)
        functions = torch.nn.functional

        def run(shape: StepShape) -> None:
            gate, up = _adapted(x, weights, slots, base, norm, shape.tokens).chunk(2, 1)
            active = functions.gelu(gate, approximate="tanh") if gelu else functions.silu(gate)
            leading(out, shape.tokens).copy_(active * up)

        return HostCommand(run)


def _adapted(
    x: Tensor, weights: LoraWeights, slots: Tensor, base: Tensor, norm: Norm | None, rows: int
) -> Tensor:
    y, x = leading(base, rows).to(torch.float32, copy=True), leading(x, rows).float()
    slots = indices("A slot", leading(slots, rows), len(weights.a), NO_LORA)
    for slot in set(slots.tolist()) - {NO_LORA}:
        own = slots == slot
        ranks = indices("A rank", weights.ranks[slot], weights.a.shape[2] + 1).tolist()
        panels = weights.b[slot].split([panels_of(outputs) for outputs in weights.outputs])
        layers = zip(y.split(list(weights.outputs), 1), weights.a[slot], panels, ranks, strict=True)
        for out, a, b, rank in layers:
            whole = b[:, :rank].transpose(0, 1).flatten(1)[:, : out.shape[1]]
            out[own] += rms_norm(x[own], norm) @ a[:rank].float().T @ whole.float()
    return y


def create(runtime: Runtime) -> ReferenceLora:
    return ReferenceLora(runtime.device)
