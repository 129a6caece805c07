"""The GELU product op."""

import attrs
from torch import Tensor

from .....ports import Command, check_gelu_product
from ..gate_product import bind_gate_product
from ..target import Target

_SPAN = 256


@attrs.frozen
class TritonGeluProduct:
    _target: Target

    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        check_gelu_product(gate, x, out)
        return bind_gate_product(self._target, gate, x, out, gelu=True, span=_SPAN)


def create(target: Target) -> TritonGeluProduct:
    return TritonGeluProduct(target)
