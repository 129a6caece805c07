"""The sigmoid product op."""

import attrs
from torch import Tensor

from .....ports import Command
from .....ports.ops.gates import check_sigmoid_product
from ..gate_product import bind_gate_product
from ..target import Target

_SPAN = 1024


@attrs.frozen
class TritonSigmoidProduct:
    _target: Target

    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        check_sigmoid_product(gate, x, out)
        return bind_gate_product(self._target, gate, x, out, gelu=False, span=_SPAN)


def create(target: Target) -> TritonSigmoidProduct:
    return TritonSigmoidProduct(target)
