"""From a file's scale for each tile to a kernel's scale for each group."""

import attrs
import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.quantization.tiles import Tiled
from ....ports import Groups, Weight
from ....ports.tensors import dtype_name
from .stored import StoredLayer


def per_group(tiles: Tensor, scheme: Tiled, layer: StoredLayer) -> Tensor:
    """A value for each tile of the whole layer, as [wanted outputs, groups]."""
    (outputs, inputs), group = scheme.tile, scheme.format.group
    if outputs == 1:
        tiles = tiles[layer.rows]
    else:
        tiles = tiles[torch.arange(layer.outputs)[layer.rows] // (outputs or layer.outputs)]
    if inputs != group:
        tiles = tiles[:, torch.arange(0, layer.inputs, group) // (inputs or layer.inputs)]
    return tiles.clone(memory_format=torch.contiguous_format)


def integer_weight(
    scheme: Tiled,
    layer: StoredLayer,
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    order: Tensor | None = None,
) -> Weight:
    """The codes are of the wanted outputs. The scales and zero points are of every tile."""
    groups = Groups(
        format=attrs.evolve(scheme.format, scales=DType(dtype_name(scales))),
        scales=per_group(scales, scheme, layer),
        subminimums=None if zero_points is None else per_group(zero_points, scheme, layer),
        order=order,
    )
    if order is not None:
        codes = codes.gather(1, order.long().expand(codes.shape))  # quicker than indexing
    return Weight(values=codes, groups=groups)


def input_order(scheme: Tiled, layer: StoredLayer, part: str, *, declared: bool) -> Tensor | None:
    """From each input's group, the order that makes every group a run. None if they already are."""
    name = f"{layer.name}.{part}"
    stored = name in layer.tensors.names
    if not (stored or declared):
        return None
    groups, order = layer.tensors.read(name, (layer.inputs,), DType.INT32).sort(stable=True)
    size, inputs = scheme.tile.inputs or layer.inputs, torch.arange(layer.inputs)
    if groups[-1] == -1:  # compressed-tensors' mark for an order that was never chosen
        return None
    if stored and not (groups == inputs // size).all():
        raise HexinferError(
            f"The tensor {name} does not put {size} inputs in each group, as config.json "
            "implies. Use the config that belongs to these weights."
        )
    return None if order.equal(inputs) else order.int()
