"""The embedding op."""

import attrs
from torch import Tensor

from .....domain.errors import HexinferError
from .....ports import Command, PackedWeight, check_embed
from ..groups.matmul import bind_dequantize
from ..launch import rows_command
from ..packing import Packed, Prepared, Scheme, bind_prepare, panels_of
from ..target import Target


@attrs.frozen
class TritonEmbed:
    _target: Target

    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or weight.gated or len(weight.panels) != 1:
            return False
        [panel] = weight.panels
        return not (panel.scheme.inputs or panel.scheme.rotated) and panel.order is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        capacity = min(len(tokens), len(out))
        if not isinstance(table, Tensor):
            if not self.reads(table):
                raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
            [panel] = panels_of(table, gated=False)
            if panel.scheme.layout:
                return rows_command([bind_dequantize(self._target, panel, out, tokens)], capacity)
            table = panel.values
        copy = bind_prepare(self._target, table, Scheme(out.dtype), Prepared(out), selected=tokens)
        return rows_command([copy], capacity)


def create(target: Target) -> TritonEmbed:
    return TritonEmbed(target)
