"""The short causal convolution in torch."""

import torch
from torch import Tensor

from ....domain.model.recurrent import ConvSpec
from ....ports import Command, Runtime
from ....ports.ops.recurrent import ConvWeights, check_causal_conv
from ....ports.ops.state import StateBatch
from ..recurrence import bind_recurrence


class ReferenceCausalConv:
    def bind(
        self,
        x: Tensor,
        spec: ConvSpec,
        weights: ConvWeights,
        batch: StateBatch,
        out: Tensor,
        *,
        gates: tuple[Tensor, Tensor] | None = None,
    ) -> Command:
        check_causal_conv(x, spec, weights, batch, out, gates)

        def advance(
            state: Tensor, x: Tensor, before: Tensor | int = 1, after: Tensor | int = 1
        ) -> tuple[Tensor, Tensor]:
            newest = (x * before).view(-1, 1, spec.span)
            window = torch.cat([state.reshape(len(newest), -1, spec.span), newest], 1)
            y = (window.transpose(0, 1).flatten(1) * weights.weight).sum(0)
            y = y if weights.bias is None else y + weights.bias
            return (torch.nn.functional.silu(y) if spec.silu else y) * after, window[:, 1:]

        return bind_recurrence(advance, (x, *(gates or ())), spec.state, batch, out)


def create(runtime: Runtime) -> ReferenceCausalConv:
    return ReferenceCausalConv()
