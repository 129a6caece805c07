"""The LoRA op of one rank among several."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from ...ports import Command, Norm, StepShape
from ...ports.ops.lora import LoraOp, LoraWeights
from .exchange import Exchange, SplitCommand

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class SplitLora(LoraWeights):
    """All of A and B, for a layer whose inputs are spread over the ranks."""

    input_shares: Sequence[range]
    input_tiles: int


class GatheringLora:
    """Each rank gathers spread inputs and adds the whole term, which keeps the bits of size 1."""

    def __init__(self, op: LoraOp, exchange: Exchange) -> None:
        self._op, self._exchange = op, exchange
        self.zeros, self.bind_gated = op.zeros, op.bind_gated

    def bind(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
    ) -> Command:
        if not isinstance(weights, SplitLora):
            return self._op.bind(x, weights, slots, out, norm=norm)
        whole, fetch = self._exchange.gathered(x, weights.input_shares, weights.input_tiles)
        add = self._op.bind(whole, weights, slots, out, norm=norm)

        def run(shape: StepShape) -> None:
            if shape.tokens:
                fetch(shape.tokens)
                add.run(shape)

        return SplitCommand(run, [add])
