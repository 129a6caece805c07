"""An int8 layer whose inputs are spread over ranks, in three steps with exchanges between.

The ranks swap their rows' `extremes`, so that all quantise with the whole row's scale. They add up
their int32 `sums`, which is exact in any order. Each then runs `finish`, and has the bits that the
linear op gives for the whole layer. Every command runs on `shape.tokens` rows.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.quantization.schemes import rotation_block
from ..program import Command
from .checks import check_apart, check_tensor, check_weights
from .linear import PackedWeight, Weight
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor


class Int8SumsOp(Protocol):
    def pack(self, whole: Weight, inputs: range) -> PackedWeight:
        """Copies these columns of an int8 layer, with all of its scales and its bias.

        With `whole.quantize`, the rotation and the scales are those of the whole rows, and
        `inputs` starts and ends on a rotation block.
        """

    def extremes(self, x: Tensor, weight: PackedWeight, out: Tensor) -> Command:
        """`out[i] = (min(x[i], 0), max(x[i], 0))` in float32, after any rotation.

        Where a row is not finite, neither is one of the two.
        """

    def sums(self, x: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor) -> Command:
        """`out[i, n] = sum (a[i, k] - zp[i]) * w[n, k]` in int32, over this share's inputs.

        `extremes` has all the shares' side by side. A row is scaled as if it were those values.
        """

    def finish(
        self,
        sums: Tensor,
        weight: PackedWeight,
        extremes: Tensor,
        out: Tensor,
        *,
        residual: Tensor | None = None,
    ) -> Command:
        """Scales the total of all the shares' sums, and adds the bias and then the residual.

        `residual` may be `out`. A row whose extremes are not finite becomes NaN.
        """


INT8_SUMS = OpName[Int8SumsOp]("int8_sums")


def check_share(whole: Weight, inputs: range) -> None:
    check_weights([whole])
    if whole.scale is None and not whole.quantize:
        raise HexinferError("Only an int8 layer has int32 sums. Use the linear op.")
    width = whole.values.shape[1]
    if inputs.step != 1 or not 0 <= inputs.start < inputs.stop <= width:
        raise HexinferError(f"A share must be a run of the layer's {width} inputs, not {inputs}.")
    block = rotation_block(width) if whole.quantize else 1
    if inputs.start % block or inputs.stop % block:
        raise HexinferError(f"A share must be whole rotation blocks of {block}, not {inputs}.")


def check_extremes(x: Tensor, weight: PackedWeight, out: Tensor) -> None:
    check_tensor("x", x, (None, weight.inputs), MODEL_DTYPES)
    check_tensor("out", out, (None, 2), (DType.FLOAT32,))
    check_apart("x", x, out)


def check_sums(x: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor) -> None:
    check_tensor("x", x, (None, weight.inputs), MODEL_DTYPES)
    _check_gathered(extremes)
    check_tensor("out", out, (None, weight.outputs), (DType.INT32,))
    check_apart("x", x, out)


def check_finish(
    sums: Tensor, weight: PackedWeight, extremes: Tensor, out: Tensor, residual: Tensor | None
) -> None:
    check_tensor("sums", sums, (None, weight.outputs), (DType.INT32,))
    _check_gathered(extremes)
    check_tensor("out", out, (None, weight.outputs), MODEL_DTYPES)
    check_apart("sums", sums, out)
    if residual is not None:
        check_tensor("residual", residual, (None, weight.outputs), MODEL_DTYPES)


def _check_gathered(extremes: Tensor) -> None:
    check_tensor("extremes", extremes, (None, None), (DType.FLOAT32,))
    if not extremes.shape[1]:
        raise HexinferError("extremes must have a column or more.")
