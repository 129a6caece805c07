"""Linear layers as the reference ops hold them."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ...domain.errors import HexinferError
from ...ports import (
    PackedWeight,
    Weight,
    check_weights,
)
from ...ports.ops.checks import FOREIGN_WEIGHT
from .groups import grouped_matmul
from .int8 import exact_sums, quantize, quantize_weights, rotate, slices


@attrs.frozen(eq=False)
class _Layer:
    weight: Weight
    rotated: bool

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.groups:
            y = grouped_matmul(x, weight.values, weight.groups)
        elif weight.scale is None:
            y = torch.cat([x @ values.float().T for values in slices(weight.values)], 1)
        else:
            whole, scale, zero_point = quantize(rotate(x) if self.rotated else x, weight.inputs)
            y = exact_sums(whole - zero_point, weight.values).float() * (scale * weight.scale)
        return y if weight.bias is None else y + weight.bias


@attrs.frozen(eq=False)
class Packed:
    layers: tuple[_Layer, ...]
    gated: bool

    @property
    def inputs(self) -> int:
        return self.layers[0].weight.values.shape[1]

    @property
    def outputs(self) -> int:
        return sum(len(layer.weight.values) for layer in self.layers) // (1 + self.gated)

    @property
    def nbytes(self) -> int:
        weights = [layer.weight for layer in self.layers]
        held = [t for w in weights for t in (w.values, w.scale, w.bias)]
        held += [t for w in weights if w.groups for t in w.groups.tensors.values()]
        return sum(t.nbytes for t in held if t is not None)


def pack_layers(parts: Sequence[Weight], device: torch.device, *, gated: bool) -> Packed:
    def own(tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else tensor.to(device, copy=True)

    check_weights(parts, gated=gated)
    layers = []
    for part in parts:
        values, scale = (
            quantize_weights(part.values) if part.quantize else (part.values, part.scale)
        )
        weight = Weight(
            values=values.to(device, copy=True),
            scale=own(scale),
            bias=own(part.bias),
            inputs=part.inputs,
            groups=part.groups
            and attrs.evolve(
                part.groups.map_rows(lambda each: each.to(device, copy=True)),
                order=own(part.groups.order),
            ),
        )
        layers.append(_Layer(weight, part.quantize))
    return Packed(tuple(layers), gated)


def own_weight(weight: PackedWeight, *, gated: bool) -> Packed:
    if not isinstance(weight, Packed) or weight.gated != gated:
        raise HexinferError(FOREIGN_WEIGHT)
    return weight
