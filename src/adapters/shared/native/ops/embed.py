"""The embedding op."""

from torch import Tensor

from .....domain.errors import HexinferError
from .....ports import (
    Command,
    PackedWeight,
)
from ..commands import Context, NativeOp
from ..packing import Packed


class NativeEmbed(NativeOp):
    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or weight.executor is not self.executor:
            return False
        first, *others = weight.layers
        plain = first.scales is None and first.order is None and not first.rotation
        return not others and first.panels is not None and plain

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        if isinstance(table, Tensor):
            return self._command(self.executor.embed(tokens, table, out))
        if not self.reads(table):
            raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
        layer = self._ours(table, gated=False).layers[0]
        return self._command(self.executor.embed_packed(tokens, layer, out))


def create(context: Context) -> NativeEmbed:
    return NativeEmbed(context)
