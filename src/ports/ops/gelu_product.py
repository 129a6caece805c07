"""A gate on a value that no linear layer of the gate's input makes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ...domain.dtypes import MODEL_DTYPES
from ..program import Command
from .checks import check_rows, check_tensor
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


class GeluProductOp(Protocol):
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        """`out = gelu(gate) * x` in the tanh form, on `shape.tokens` rows. `out` may be either."""


GELU_PRODUCT = OpName[GeluProductOp]("gelu_product")


def check_gelu_product(gate: Tensor, x: Tensor, out: Tensor) -> None:
    check_rows(x, out, None)
    check_tensor("gate", gate, (None, out.shape[1]), MODEL_DTYPES)
