"""The embedding op in torch."""

from operator import attrgetter

from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import (
    Command,
    PackedWeight,
    Runtime,
    StepShape,
    Weight,
    check_embed,
)
from ..command import HostCommand, indices, leading
from ..groups import rows_of
from ..layers import Packed, own_weight


class ReferenceEmbed:
    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or len(weight.layers) != 1:
            return False
        head = weight.layers[0].weight
        return head.groups.plain if head.groups else head.scale is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        if not isinstance(table, Tensor) and not self.reads(table):
            raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
        rows, groups = attrgetter("values", "groups")(
            Weight(values=table)
            if isinstance(table, Tensor)
            else own_weight(table, gated=False).layers[0].weight
        )

        def run(shape: StepShape) -> None:
            chosen = indices("A token id", leading(tokens, shape.tokens), len(rows))
            leading(out, shape.tokens).copy_(
                rows_of(rows, groups, chosen) if groups else rows[chosen]
            )

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceEmbed:
    return ReferenceEmbed()
