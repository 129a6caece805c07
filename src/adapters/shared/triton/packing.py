"""Weights on the device, and the preparation of a product's input."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....domain.model.groups import INPUT_GROUP
from ....domain.model.quantization.schemes import rotation_block
from ....ports import InputQuantization, Norm, PackedWeight, Weight, check_weights
from ....ports.ops.checks import FOREIGN_WEIGHT
from ..torch_device import memory_errors
from .arguments import matrix
from .groups.layout import GroupLayout, banded, layout_of, packed_codes, packed_factors
from .kernels.rows import prepare
from .launch import Launch, Step, pieces, power_of_two
from .target import Target

# Weights are converted this many at a time, which bounds the temporary copy.
_SLICE = 1 << 25
_SPAN = 1024


class Scheme(NamedTuple):
    """Layers that agree on this can be one product."""

    dtype: torch.dtype
    inputs: InputQuantization | None = None
    rotated: bool = False
    layout: GroupLayout | None = None
    order: bytes | None = None
    fp8_inputs: bool = False
    fp8_blocks: bool = False
    """The inputs may be rounded, and some output has more than one scale."""


class Prepared(NamedTuple):
    """Rows ready for a product. In e4m3 each has a scale, and in int8 a zero point too."""

    values: Tensor
    scales: Tensor | None = None
    zeros: Tensor | None = None


@attrs.frozen(kw_only=True, eq=False)
class Panel:
    """The layers of one product. With `pairs`, rows of the gate and of up alternate."""

    scheme: Scheme
    values: Tensor
    scales: Tensor | None
    """With a layout, these two are its codes and its factors."""
    sums: Tensor | None = None
    bias: Tensor | None = None
    order: Tensor | None = None
    pairs: bool

    @property
    def inputs(self) -> int:
        return self.scheme.layout.inputs if self.scheme.layout else self.values.shape[1]

    @property
    def nbytes(self) -> int:
        held = (self.values, self.scales, self.sums, self.bias, self.order)
        return sum(tensor.nbytes for tensor in held if tensor is not None)

    def rows(self, run: slice) -> "Panel":
        scales, sums, bias = (
            t if t is None else t[run] for t in (self.scales, self.sums, self.bias)
        )
        return attrs.evolve(self, values=self.values[run], scales=scales, sums=sums, bias=bias)


@attrs.frozen(eq=False)
class Packed:
    panels: tuple[Panel, ...]
    gated: bool

    @property
    def inputs(self) -> int:
        return self.panels[0].inputs

    @property
    def outputs(self) -> int:
        return sum(len(panel.values) for panel in self.panels) // (1 + self.gated)

    @property
    def nbytes(self) -> int:
        return sum(panel.nbytes for panel in self.panels)


def pack(target: Target, parts: Sequence[Weight], *, gated: bool) -> Packed:
    return Packed(tuple(map(in_bands, plain_panels(target, parts, gated=gated))), gated)


def in_bands(panel: Panel) -> Panel:
    """With its factors as the kernels read them. It can then be cut only between bands."""
    if panel.scheme.layout is None or panel.scales is None:
        return panel
    with memory_errors():
        return attrs.evolve(panel, scales=banded(panel.scales))


def plain_panels(target: Target, parts: Sequence[Weight], *, gated: bool) -> tuple[Panel, ...]:
    check_weights(parts, gated=gated)
    groups = [(scheme, list(group)) for scheme, group in itertools.groupby(parts, _scheme)]
    pairs = gated and len(groups) == 1
    with memory_errors():
        return tuple(_panel(target, *group, pairs) for group in groups)


def panels_of(weight: PackedWeight, *, gated: bool) -> tuple[Panel, ...]:
    if not isinstance(weight, Packed) or weight.gated != gated:
        raise HexinferError(FOREIGN_WEIGHT)
    return weight.panels


def bind_prepare(
    target: Target,
    x: Tensor,
    scheme: Scheme,
    out: Prepared,
    norm: Norm | None = None,
    selected: Tensor | None = None,
    order: Tensor | None = None,
    experts: Tensor | None = None,
) -> Step:
    """With `experts`, `order` has a row for each expert, and `out` one for each pair."""
    width, inputs = x.shape[1], scheme.inputs or InputQuantization()
    dynamic = "symmetric" if inputs.symmetric else "asymmetric"
    kind, held = "static" if inputs.scale else dynamic, power_of_two(width)
    if out.values.dtype == torch.float8_e4m3fn:
        kind, held = "fp8", max(held, INPUT_GROUP)
    elif scheme.inputs is None:
        kind, held = "float", held if norm else min(held, _SPAN)
    launch = Launch(
        prepare,
        warps=target.tuning.row_warps(held),
        x=matrix(x),
        x_rows=len(x),
        selected=selected,
        orders=order,
        experts=experts,
        norm=norm and norm.weight,
        eps=float(norm.eps if norm else 0),
        out=matrix(out.values),
        scales=out.scales,
        zeros=out.zeros,
        fixed_scale=float(inputs.scale or 1),
        fixed_zero=inputs.zero_point,
        WIDTH=width,
        PADDED=held,
        ROUNDS=rotation_block(width).bit_length() - 1 if scheme.rotated else 0,
        SCHEME=kind,
        SHARED=1 if experts is None else len(out.values) // max(1, len(x)),
        PDL=target.tuning.pdl,
    )
    return lambda rows: launch(rows * pieces(width, held))


def _scheme(part: Weight) -> Scheme:
    if groups := part.groups:
        scales = groups.scales if groups.fp8_inputs else None
        return Scheme(
            torch.int32,
            rotated=groups.rotated,
            layout=layout_of(groups.format, part.values.shape[1]),
            order=None if groups.order is None else groups.order.cpu().numpy().tobytes(),
            fp8_inputs=groups.fp8_inputs and groups.format.fp8,
            fp8_blocks=scales is not None and bool((scales != scales[:, :1]).any()),
        )
    if part.quantize or part.scale is not None:
        return Scheme(torch.int8, part.inputs, part.quantize)
    return Scheme(part.values.dtype)


def _panel(target: Target, scheme: Scheme, parts: Sequence[Weight], pairs: bool) -> Panel:
    sizes = [len(part.values) for part in parts]
    outputs, inputs = sum(sizes), parts[0].values.shape[1]
    layout, order = scheme.layout, None
    values = target.zeros((outputs, layout.code_words if layout else inputs), scheme.dtype)
    scales = target.zeros((outputs,), torch.float32) if scheme.inputs else None
    if layout:
        scales = target.zeros((outputs, layout.factor_words), torch.int32)
    if (groups := parts[0].groups) and groups.order is not None:
        order = groups.order.to(values.device, copy=True)
    biased = any(part.bias is not None for part in parts)
    bias = target.zeros((outputs,), torch.float32) if biased else None
    for index, part in enumerate(parts):
        start = sum(sizes[:index])
        rows = slice(index, None, 2) if pairs else slice(start, start + sizes[index])
        if scales is not None and layout and part.groups:
            scales[rows].copy_(packed_factors(layout, part.groups))
            step = max(1, _SLICE // inputs)
            for codes, into in zip(part.values.split(step), values[rows].split(step), strict=True):
                into.copy_(packed_codes(layout, codes.to(values.device)))
        elif scales is not None and part.quantize:
            _quantize(target, part.values, values[rows], scales[rows])
        else:
            values[rows].copy_(part.values)
            if scales is not None and part.scale is not None:
                scales[rows].copy_(part.scale)
        if bias is not None and part.bias is not None:
            bias[rows].copy_(part.bias)
    sums = None
    if scheme.inputs and (scheme.inputs.zero_point or not scheme.inputs.symmetric):
        slices = values.split(max(1, _SLICE // inputs))
        sums = torch.cat([each.sum(1, dtype=torch.int32) for each in slices])
    return Panel(
        scheme=scheme, values=values, scales=scales, sums=sums, bias=bias, order=order, pairs=pairs
    )


def _quantize(target: Target, floats: Tensor, values: Tensor, scales: Tensor) -> None:
    """A row of weights is rotated and quantised just as a row of inputs is."""
    scheme = Scheme(torch.int8, InputQuantization(), rotated=True)
    step = max(1, _SLICE // floats.shape[1])
    for source, whole, scale in zip(
        *(t.split(step) for t in (floats, values, scales)), strict=True
    ):
        found = target.zeros(scale.shape, torch.float32)
        out = Prepared(whole, found, target.zeros(scale.shape, torch.int32))
        staged = target.zeros(source.shape, source.dtype).copy_(source)
        bind_prepare(target, staged, scheme, out)(len(source))
        scale.copy_(found)
