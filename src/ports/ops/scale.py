"""Scaling, soft-capping and adding, element by element."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

import attrs

from ...domain.dtypes import DType
from ..program import Command
from .checks import check_positive, check_rows, check_tensor
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class Scaling:
    """`x * factor`, and then `softcap * tanh(x / softcap)` if there is a cap."""

    factor: float = 1.0
    by_position: tuple[Tensor, Tensor] | None = None
    """float32 factors and int32 positions: row `i` takes `factors[positions[i]]` as well."""
    softcap: float | None = None


class ScaleOp(Protocol):
    def bind(
        self,
        x: Tensor,
        scaling: Scaling,
        out: Tensor,
        *,
        residual: Tensor | None = None,
        logits: bool = False,
    ) -> Command:
        """`out = scaling(x) + residual`. `out` may be either input.

        It runs on `shape.tokens` rows or, for float32 `logits`, on `shape.samples`.
        """


SCALE = OpName[ScaleOp]("scale")


def check_scale(x: Tensor, scaling: Scaling, out: Tensor, residual: Tensor | None) -> None:
    check_rows(x, out, residual)
    if scaling.softcap is not None:
        check_positive("softcap", scaling.softcap)
    if scaling.by_position:
        factors, positions = scaling.by_position
        check_tensor("factors", factors, (None,), (DType.FLOAT32,))
        check_tensor("positions", positions, (None,), (DType.INT32,))
