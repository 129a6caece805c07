"""The embedding op in torch."""

from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import (
    Command,
    PackedWeight,
    Runtime,
    StepShape,
    check_embed,
)
from ..command import HostCommand, indices, leading
from ..layers import Packed, own_weight


class ReferenceEmbed:
    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or len(weight.layers) != 1:
            return False
        return weight.layers[0].weight.scale is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        if not isinstance(table, Tensor) and not self.reads(table):
            raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
        rows = (
            table
            if isinstance(table, Tensor)
            else own_weight(table, gated=False).layers[0].weight.values
        )

        def run(shape: StepShape) -> None:
            chosen = indices("A token id", leading(tokens, shape.tokens), len(rows))
            leading(out, shape.tokens).copy_(rows[chosen])

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceEmbed:
    return ReferenceEmbed()
