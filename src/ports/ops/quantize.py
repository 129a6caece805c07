"""Making a float layer's codes and scales at load."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from ...domain.dtypes import MODEL_DTYPES
from ...domain.errors import HexinferError
from ...domain.model.groups import GroupFormat
from ...domain.model.quantization.at_load import FORMATS
from .checks import check_tensor
from .linear import Weight
from .name import OpName

if TYPE_CHECKING:
    from torch import Tensor

FP8_MAX = 448
REACHES = tuple(step / 6 for step in range(-7, 9))
"""How far past the lowest level the search tries putting a group's largest weight."""


class QuantizeOp(Protocol):
    def quantize(self, values: Tensor, format: GroupFormat, *, rotate: bool) -> Weight:
        """Float [outputs, inputs] on the host, as a layer for this adapter's linear ops to pack.

        The format is FP8 with a float32 scale, which is `max|w| / 448` along each output. Or it is
        signed with int8 subscales, which are searched for the least squared error.
        """


def check_quantize(values: Tensor, format: GroupFormat) -> None:
    check_tensor("A weight to quantise", values, (None, None), MODEL_DTYPES)
    if format not in FORMATS:
        raise HexinferError(f"Weights are not quantised at load to {format}.")


QUANTIZE = OpName[QuantizeOp]("quantize")
