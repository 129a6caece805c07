"""gpt-oss's experts: stacked, with biases, and with gate's and up's outputs in turns.

A stack of floats is [experts, inputs, outputs]. In MXFP4, `_blocks` is [experts, outputs, groups,
16], with two codes in a byte, and `_scales` has an exponent for each group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.model.experts import ExpertsSpec
from ...domain.model.groups import GroupFormat
from ...domain.model.quantization.mxfp4 import StackedMXFP4
from ...domain.model.quantization.schemes import Scheme
from ...domain.model.spec import LinearSpec
from ...ports import Groups, Router, Weight
from .stored_experts import StoredExperts
from .tensors import TensorReader

if TYPE_CHECKING:
    from torch import Tensor

# The stack that holds each of gate, up and down, and which of its outputs.
_PLACES = (
    ("gate_up_proj", slice(0, None, 2)),
    ("gate_up_proj", slice(1, None, 2)),
    ("down_proj", slice(0, None, 1)),
)


@attrs.frozen
class InterleavedExperts(StoredExperts):
    def router(self, tensors: TensorReader, scheme_of: Callable[[str], Scheme | None]) -> Router:
        name = f"{self._module_in(tensors)}.{self.names.router}.bias"
        bias = tensors.read(name, (self.spec.count,)).float()
        return attrs.evolve(super().router(tensors, scheme_of), logit_bias=bias)

    def experts(
        self, tensors: TensorReader, scheme_of: Callable[[str], Scheme | None]
    ) -> Iterator[list[tuple[Weight, Scheme | None]]]:
        """A GGUF file has them one by one instead."""
        module, layers = self._stack_in(tensors), self.layers(0)
        schemes = [scheme_of(layer.name) for layer in layers]
        packed = isinstance(schemes[0], StackedMXFP4)
        if not packed and f"{module}.gate_up_proj" not in tensors.names:
            return super().experts(tensors, scheme_of)
        stacks = [
            _Stack(tensors, f"{module}.{name}", self.spec, rows, layer).weights(scheme)
            for (name, rows), layer, scheme in zip(_PLACES, layers, schemes, strict=True)
        ]
        return (list(zip(each, schemes, strict=True)) for each in zip(*stacks, strict=True))


@attrs.frozen
class _Stack:
    """One of the three layers, of every expert."""

    _tensors: TensorReader
    _name: str
    _spec: ExpertsSpec
    _rows: slice
    _layer: LinearSpec

    def weights(self, scheme: Scheme | None) -> Iterator[Weight]:
        shape = (self._spec.count, self._layer.outputs * self._rows.step)
        biases = self._held("_bias", shape)[:, self._rows].float().contiguous()
        packed = scheme.format if isinstance(scheme, StackedMXFP4) else None
        weights = self._codes(packed, *shape) if packed else self._floats(*shape)
        return (attrs.evolve(w, bias=bias) for w, bias in zip(weights, biases, strict=True))

    def _held(self, suffix: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        held = self._spec.held
        return self._tensors.read(self._name + suffix, shape, dtype)[held.start : held.stop]

    def _floats(self, count: int, outputs: int) -> Iterator[Weight]:
        for values in self._held("", (count, self._layer.inputs, outputs)):
            yield Weight(values=values.T[self._rows].contiguous())

    def _codes(self, form: GroupFormat, count: int, outputs: int) -> Iterator[Weight]:
        from .encodings.packing import unpack

        inputs = self._layer.inputs
        shape = (count, outputs, -(-inputs // form.group))
        blocks = self._held("_blocks", (*shape, form.group // 2), DType.UINT8)
        scales = self._held("_scales", shape, DType.UINT8)
        for codes, exponents in zip(blocks[:, self._rows], scales[:, self._rows], strict=True):
            groups = Groups(format=form, subscales=exponents.contiguous())
            yield Weight(values=unpack(codes, form.bits, inputs), groups=groups)
