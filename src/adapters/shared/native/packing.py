"""Packed weights, and the memory that they live in."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs
import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....domain.model.groups import GroupFormat
from ....domain.model.quantization.schemes import rotation_block
from ....domain.units import MIB
from ....ports import InputQuantization, Weight, check_weights
from ....ports.ops.int8_sums import check_share
from ..torch_device import map_zeros
from ._kernels import LANES, PANEL, Executor

if TYPE_CHECKING:
    from ._onednn import Session

_HUGE_PAGE = 2 * MIB
_CHUNK = 256 * MIB
_CACHE_LINE = 64


@attrs.frozen(kw_only=True, eq=False)
class Layer:
    """One layer, as `Layer` in csrc/cpu/ops/ops.h describes it."""

    outputs: int
    inputs: int
    panels: Tensor | None
    matmul: object = None
    matmul_bytes: int = 0
    scales: Tensor | None
    sums: Tensor | None
    bias: Tensor | None
    rotation: int
    scheme: InputQuantization
    format: GroupFormat | None = None
    order: Tensor | None = None


@attrs.frozen(eq=False)
class Packed:
    layers: tuple[Layer, ...]
    gated: bool
    executor: Executor
    """Whose ISA the panels are laid out for."""

    @property
    def inputs(self) -> int:
        return self.layers[0].inputs

    @property
    def outputs(self) -> int:
        return sum(layer.outputs for layer in self.layers) // (1 + self.gated)

    @property
    def nbytes(self) -> int:
        tensors = [
            t for each in self.layers for t in (each.panels, each.scales, each.sums, each.bias)
        ]
        own = sum(tensor.nbytes for tensor in tensors if tensor is not None)
        return own + sum(layer.matmul_bytes for layer in self.layers)


@attrs.frozen(eq=False)
class Share:
    """Some of an int8 layer's inputs. It is no `Packed`, since it is no layer on its own."""

    packed: Packed

    @property
    def inputs(self) -> int:
        return self.packed.inputs

    @property
    def outputs(self) -> int:
        return self.packed.outputs

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes


class _Arena:
    """Zeroed memory in huge pages, handed out in order, so that decoding reads one long stream."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, nbytes: int) -> Tensor:
        if nbytes > len(self._free):
            memory = map_zeros(max(nbytes, _CHUNK) + _HUGE_PAGE)
            with contextlib.suppress(AttributeError, OSError):  # only some Linux kernels have them
                memory.madvise(mmap.MADV_HUGEPAGE)
            chunk = torch.frombuffer(memory, dtype=torch.uint8)
            self._free = chunk[-chunk.data_ptr() % _HUGE_PAGE :]
        taken, self._free = self._free[:nbytes], self._free[nbytes + -nbytes % _CACHE_LINE :]
        return taken


class Packer:
    def __init__(self, executor: Executor, library: Session | None) -> None:
        self._executor = executor
        self._library = library
        self.arena = _Arena()

    def pack(self, parts: Sequence[Weight], *, gated: bool) -> Packed:
        if self._library is None:
            return self.pack_panels(parts, gated=gated)
        check_weights(parts, gated=gated)
        layers = [self._pack_for(self._library, part) for part in parts]
        return Packed(tuple(layers), gated, self._executor)

    def pack_panels(self, parts: Sequence[Weight], *, gated: bool) -> Packed:
        """For our own kernels, whatever the linear backend."""
        check_weights(parts, gated=gated)
        # Gate and up are read in turns, so their panels lie in turns.
        groups = [parts] if gated else [[part] for part in parts]
        panels = [each for group in groups for each in self._interleaved_panels(group)]
        layers = [self._fill(*pair, plain=False) for pair in zip(parts, panels, strict=True)]
        return Packed(tuple(layers), gated, self._executor)

    def pack_share(self, whole: Weight, inputs: range) -> Share:
        check_share(whole, inputs)
        values, scale, rotation = whole.values, whole.scale, 0
        if whole.quantize:
            plain = torch.zeros(_panel_shape(whole), dtype=torch.int8)
            layer = self._fill(whole, plain, plain=True)
            assert layer.scales is not None
            scale, rotation = layer.scales[: layer.outputs], layer.rotation
            values = plain.view(len(plain) * PANEL, -1)[: layer.outputs]
        columns = values[:, inputs.start : inputs.stop]
        part = attrs.evolve(whole, values=columns, scale=scale, quantize=False)
        packed = self.pack([part], gated=False)
        layers = (attrs.evolve(packed.layers[0], rotation=rotation),)
        return Share(attrs.evolve(packed, layers=layers))

    def _interleaved_panels(self, parts: Sequence[Weight]) -> list[Tensor]:
        count, _ = _panel_shape(parts[0])
        dtypes = [torch.int8 if part.quantize else part.values.dtype for part in parts]
        sizes = [
            _panel_shape(part)[1] * dtype.itemsize
            for part, dtype in zip(parts, dtypes, strict=True)
        ]
        memory = self.arena.take(count * sum(sizes)).view(count, -1)
        return [
            each.view(dtype)
            for each, dtype in zip(torch.split(memory, sizes, 1), dtypes, strict=True)
        ]

    def _pack_for(self, library: Session, part: Weight) -> Layer:
        if part.groups:
            raise HexinferError(
                "oneDNN takes no grouped weights. Run with --linear-backend native."
            )
        int8 = part.quantize or part.scale is not None
        plain = torch.zeros(_panel_shape(part), dtype=torch.int8 if int8 else torch.float32)
        layer = self._fill(part, plain, plain=True)
        matmul, nbytes = library.pack(plain.view(len(plain) * PANEL, -1).numpy())
        return attrs.evolve(layer, panels=None, matmul=matmul, matmul_bytes=nbytes)

    def _fill(self, part: Weight, panels: Tensor, *, plain: bool) -> Layer:
        def per_channel(values: Tensor | None, dtype: torch.dtype = torch.float32) -> Tensor:
            padded = torch.zeros(len(panels) * PANEL, dtype=dtype)
            if values is not None:
                padded[: len(values)] = values
            return padded

        outputs, inputs = part.values.shape
        int8, groups = panels.dtype == torch.int8, part.groups
        rotated = groups.rotated if groups else part.quantize
        layer = Layer(
            outputs=outputs,
            inputs=inputs,
            panels=panels,
            scales=per_channel(part.scale) if int8 else None,
            sums=per_channel(None, torch.int32) if int8 else None,
            bias=None if part.bias is None else per_channel(part.bias),
            rotation=rotation_block(inputs) if rotated else 0,
            scheme=part.inputs,
            format=groups.format if groups else None,
            order=None if groups is None or groups.order is None else groups.order.clone(),
        )
        if groups:
            tensors = {name: each.contiguous() for name, each in groups.tensors.items()}
            program = self._executor.pack_groups({"codes": part.values, **tensors}, layer)
        else:
            program = self._executor.pack(part.values, layer, plain)
        program.run((0, 0, 0), False)
        return layer


def _panel_shape(part: Weight) -> tuple[int, int]:
    outputs, inputs = part.values.shape
    row = part.groups.format.row_bytes(inputs) if part.groups else -(-inputs // LANES) * LANES
    return -(-outputs // PANEL), row * PANEL
