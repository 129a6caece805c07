"""One linear layer as a checkpoint stores it, in any scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.model.quantization.schemes import W8A8, Encoded, Scheme, stores_floats
from ...ports import InputQuantization, Weight
from .encodings import decode
from .encodings.stored import StoredLayer
from .tensors import TensorReader

if TYPE_CHECKING:
    from torch import Tensor


def read_layer(layer: StoredLayer, scheme: Scheme | None) -> Weight:
    """With no bias. What is to be quantised at load comes as floats."""
    tensors, name, outputs, inputs, rows = layer
    if isinstance(scheme, Encoded):
        return decode(scheme, layer)
    if stores_floats(scheme):
        return Weight(values=tensors.read(f"{name}.weight", (outputs, inputs))[rows])
    assert isinstance(scheme, W8A8)
    values = tensors.read(f"{name}.weight", (outputs, inputs), DType.INT8)
    tensors.expect_zeros(f"{name}.weight_zero_point")
    return Weight(
        values=values[rows],
        scale=tensors.channel_scales(f"{name}.weight_scale", outputs)[rows],
        inputs=_input_quantization(tensors, name, scheme),
    )


def as_floats(weight: Weight) -> Tensor:
    """The [outputs, inputs] that a stored layer stands for."""
    if weight.scale is not None:
        return weight.values * weight.scale[:, None]
    if weight.groups is None:
        return weight.values
    values, order = weight.groups.dequantize(weight.values), weight.groups.order
    return values if order is None else values[:, order.argsort()]


def map_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return attrs.evolve(
        weight,
        values=change(weight.values),
        bias=None if weight.bias is None else change(weight.bias),
        scale=None if weight.scale is None else change(weight.scale),
        groups=weight.groups and weight.groups.map_rows(change),
    )


def _input_quantization(tensors: TensorReader, layer: str, scheme: W8A8) -> InputQuantization:
    if scheme.dynamic:
        return InputQuantization(symmetric=scheme.symmetric)
    zero_point = 0
    if scheme.symmetric:
        tensors.expect_zeros(f"{layer}.input_zero_point")
    else:
        zero_point = int(tensors.number(f"{layer}.input_zero_point", DType.INT8))
    scale = tensors.scale(f"{layer}.input_scale")
    return InputQuantization(scale=scale, zero_point=zero_point, symmetric=scheme.symmetric)
