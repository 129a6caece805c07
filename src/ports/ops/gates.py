"""The gates of hybrid models. Each runs on `shape.tokens` rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ...domain.dtypes import MODEL_DTYPES
from ...domain.errors import HexinferError
from ..program import Command
from .checks import check_norm, check_rows, check_tensor
from .linear import Norm
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


class GatedNormOp(Protocol):
    def bind(
        self, x: Tensor, gate: Tensor, norm: Norm, size: int, out: Tensor, *, gate_first: bool
    ) -> Command:
        """`out = norm(x) * silu(gate)` or, with `gate_first`, `norm(x * silu(gate))`.

        Each run of `size` columns is normed by itself. The weight is as wide as a whole row.
        `out` may be either input.
        """


class SigmoidProductOp(Protocol):
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        """`out = sigmoid(gate) * x`. `out` may be either."""


GATED_NORM = OpName[GatedNormOp]("gated_norm")
SIGMOID_PRODUCT = OpName[SigmoidProductOp]("sigmoid_product")


def check_gated_norm(x: Tensor, gate: Tensor, norm: Norm, size: int, out: Tensor) -> None:
    check_rows(x, out, None)
    check_tensor("gate", gate, (None, out.shape[1]), MODEL_DTYPES)
    check_norm("norm", norm, out.shape[1])
    if size < 1 or out.shape[1] % size:
        raise HexinferError(f"A row of {out.shape[1]} is not made of runs of {size}.")


def check_sigmoid_product(gate: Tensor, x: Tensor, out: Tensor) -> None:
    check_rows(x, out, None)
    check_tensor("gate", gate, (None, out.shape[1]), MODEL_DTYPES)
