"""One linear layer as a checkpoint stores it, in any scheme."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.model.quantization.schemes import W8A8, Encoded, Scheme, stores_floats
from ...domain.model.quantization.tiles import Tiled
from ...domain.model.spec import LinearSpec
from ...ports import InputQuantization, Weight
from .encodings import decode
from .encodings.stored import StoredLayer
from .tensors import TensorReader

if TYPE_CHECKING:
    from torch import Tensor

_SCALES = ("weight_scale", "weight_scale_inv", "scales")
# Grouped kernels scale their inputs afresh, and the config has the shape.
_UNNEEDED = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "weight_shape",
)


def read_layer(layer: StoredLayer, scheme: Scheme | None) -> Weight:
    """With no bias. What is to be quantised at load comes as floats."""
    tensors, name, outputs, inputs, rows = layer
    if isinstance(scheme, Tiled):
        tensors.pass_over(*(f"{name}.{part}" for part in _UNNEEDED))
        # Quantisers leave layers alone without saying so, as DeepSeek V3.2's weights_proj.
        if layer.has("weight") and not any(map(layer.has, _SCALES)):
            scheme = None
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


def as_stored(layer: LinearSpec, tensors: TensorReader) -> LinearSpec:
    """GPTQModel saves the halves of a stacked `gate_up_proj` apart."""
    if layer.stacked and layer.name.endswith(".gate_up_proj"):
        half = layer.name.replace(".gate_up_", ".up_" if layer.stacked[0] else ".gate_")
        if any(f"{half}.{part}" in tensors.names for part in ("qweight", "weight")):
            return attrs.evolve(layer, name=half, stacked=None)
    return layer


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


def in_head_order(rows: Tensor, head_order: tuple[int, ...]) -> Tensor:
    if not head_order:
        return rows
    heads: Tensor = rows.unflatten(0, (-1, len(head_order)))
    return heads[:, list(head_order)].flatten(0, 1)


def by_rank(rows: Tensor, tiles: int, ranks: int) -> Tensor:
    """Each rank's runs of all the tiles come together, so that its share is one run."""
    runs: Tensor = rows.unflatten(0, (tiles, ranks, -1))
    return runs.transpose(0, 1).flatten(0, 2)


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
