"""The scale op."""

from torch import Tensor

from .....ports import (
    Command,
    Scaling,
)
from ..commands import Context, NativeOp


class NativeScale(NativeOp):
    def bind(
        self,
        x: Tensor,
        scaling: Scaling,
        out: Tensor,
        *,
        residual: Tensor | None = None,
        logits: bool = False,
    ) -> Command:
        factors, positions = scaling.by_position or (None, None)
        return self._named(
            "scale",
            {"x": x, "out": out, "residual": residual, "factors": factors, "positions": positions},
            {"factor": scaling.factor, "softcap": scaling.softcap, "logits": logits},
        )


def create(context: Context) -> NativeScale:
    return NativeScale(context)
