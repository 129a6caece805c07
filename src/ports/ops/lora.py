"""LoRA: adding each row's own low-rank term to what the linear op has just computed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

import attrs

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.lora import PANEL, panels_of
from ..program import Command
from ..tensors import dtype_name
from .checks import check_apart, check_norm, check_tensor
from .linear import Norm
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor

NO_LORA = -1
"""The slot of a row that has no adapter."""


@attrs.frozen(kw_only=True, eq=False)
class LoraWeights:
    """A and B of layers that share an input, in a slot for each adapter. The tensors are dense."""

    outputs: tuple[int, ...]
    """Of each layer."""
    a: Tensor
    """[slots, layers, most rank, inputs]."""
    b: Tensor
    """[slots, panels, most rank, 32], in `a`'s dtype: B transposed, and cut into panels of 32
    outputs. Each layer starts a new panel."""
    ranks: Tensor
    """int32 [slots, layers]. Nothing past a rank counts, and 0 leaves the layer as it is."""

    @property
    def nbytes(self) -> int:
        return self.a.nbytes + self.b.nbytes + self.ranks.nbytes


class LoraOp(Protocol):
    """Row `i` takes the adapter in the slot `slots[i]`, an int32. Sums are in float32.

    Slots and weights change only between programs, so a command may read them early.
    """

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """Dense memory for `LoraWeights`, of the kind that this op reads fastest."""

    def bind(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
    ) -> Command:
        """`out += B A norm(x)` on `shape.tokens` rows, with the layers' outputs side by side."""

    def bind_gated(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        base: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
    ) -> Command:
        """`out = silu(gate) * up`, of the halves of `base + B A norm(x)`. GELU is the tanh form."""


LORA = OpName[LoraOp]("lora")


def check_lora(
    x: Tensor,
    weights: LoraWeights,
    slots: Tensor,
    base: Tensor,
    norm: Norm | None,
    gated: Tensor | None = None,
) -> None:
    outputs = weights.outputs
    check_tensor("a", weights.a, (None, len(outputs), None, None), MODEL_DTYPES)
    count, _, rank, inputs = weights.a.shape
    panels = sum(map(panels_of, outputs))
    check_tensor("b", weights.b, (count, panels, rank, PANEL), (DType(dtype_name(weights.a)),))
    check_tensor("ranks", weights.ranks, (count, len(outputs)), (DType.INT32,))
    tensors = (weights.a, weights.b, weights.ranks)
    if not all(each.is_contiguous() and each.numel() for each in tensors) or min(outputs) < 1:
        raise HexinferError("a, b and ranks must be dense, and not empty.")
    check_tensor("slots", slots, (None,), (DType.INT32,))
    check_tensor("x", x, (None, inputs), MODEL_DTYPES)
    check_tensor("base", base, (None, sum(outputs)), MODEL_DTYPES)
    check_norm("norm", norm, inputs)
    check_apart("x", x, base)
    if gated is not None:
        if outputs != (outputs[0],) * 2:
            raise HexinferError("A gated op needs two layers of one shape.")
        check_tensor("out", gated, (None, outputs[0]), MODEL_DTYPES)
        check_apart("base", base, gated)
        check_apart("x", x, gated)
