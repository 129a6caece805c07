"""The embedding and linear ops in torch."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import (
    Command,
    Norm,
    PackedWeight,
    StepShape,
    Weight,
    check_embed,
    check_linear,
    check_weights,
)
from ....ports.ops.checks import FOREIGN_WEIGHT
from ..command import HostCommand, indices, leading, rms_norm
from ..int8 import exact_sums, quantize, quantize_weights, rotate, slices


@attrs.frozen(eq=False)
class _Layer:
    weight: Weight
    rotated: bool

    def __call__(self, x: Tensor) -> Tensor:
        weight = self.weight
        if weight.scale is None:
            y = torch.cat([x @ values.float().T for values in slices(weight.values)], 1)
        else:
            whole, scale, zero_point = quantize(rotate(x) if self.rotated else x, weight.inputs)
            y = exact_sums(whole - zero_point, weight.values).float() * (scale * weight.scale)
        return y if weight.bias is None else y + weight.bias


@attrs.frozen(eq=False)
class _Packed:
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
        return sum(t.nbytes for w in weights for t in (w.values, w.scale, w.bias) if t is not None)


def _pack(parts: Sequence[Weight], device: torch.device, *, gated: bool) -> _Packed:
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
        )
        layers.append(_Layer(weight, part.quantize))
    return _Packed(tuple(layers), gated)


def _ours(weight: PackedWeight, *, gated: bool) -> _Packed:
    if not isinstance(weight, _Packed) or weight.gated != gated:
        raise HexinferError(FOREIGN_WEIGHT)
    return weight


class ReferenceEmbed:
    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, _Packed) or len(weight.layers) != 1:
            return False
        return weight.layers[0].weight.scale is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        if not isinstance(table, Tensor) and not self.reads(table):
            raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
        rows = (
            table
            if isinstance(table, Tensor)
            else _ours(table, gated=False).layers[0].weight.values
        )

        def run(shape: StepShape) -> None:
            chosen = indices("A token id", leading(tokens, shape.tokens), len(rows))
            leading(out, shape.tokens).copy_(rows[chosen])

        return HostCommand(run)


@attrs.frozen
class ReferenceLinear:
    _device: torch.device

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return _pack(parts, self._device, gated=False)

    def bind(
        self,
        x: Tensor,
        weight: PackedWeight,
        out: Tensor,
        *,
        norm: Norm | None = None,
        residual: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Command:
        layers = _ours(weight, gated=False).layers
        check_linear(x, weight, out, norm, residual, rows)

        def run(shape: StepShape) -> None:
            if rows is None:
                chosen = leading(x, shape.tokens)
            else:
                chosen = x[indices("A selected row", leading(rows, shape.samples), len(x))]
            if count := len(chosen):
                normed = rms_norm(chosen.float(), norm)
                y = torch.cat([layer(normed) for layer in layers], 1)
                leading(out, count).copy_(y if residual is None else y + leading(residual, count))

        return HostCommand(run)


@attrs.frozen
class ReferenceGatedLinear:
    _device: torch.device

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return _pack((gate, up), self._device, gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        gate, up = _ours(weight, gated=True).layers
        check_linear(x, weight, out, norm)

        def run(shape: StepShape) -> None:
            if shape.tokens:
                normed = rms_norm(leading(x, shape.tokens).float(), norm)
                leading(out, shape.tokens).copy_(
                    torch.nn.functional.silu(gate(normed)) * up(normed)
                )

        return HostCommand(run)
