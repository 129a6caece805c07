"""The embedding and linear ops."""

from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from .....domain.errors import HexinferError
from .....ports import Command, Norm, PackedWeight, StepShape, Weight, check_embed, check_linear
from ..launch import DeviceCommand, within
from ..matmul import Epilogue, Step, bind_matmul
from ..packing import Packed, Panel, Prepared, Scheme, bind_prepare, pack, panels_of
from ..target import Target


@attrs.frozen
class TritonEmbed:
    _target: Target

    def reads(self, weight: PackedWeight) -> bool:
        if not isinstance(weight, Packed) or weight.gated or len(weight.panels) != 1:
            return False
        return weight.panels[0].scales is None

    def bind(self, tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> Command:
        check_embed(tokens, table, out)
        if not isinstance(table, Tensor):
            if not self.reads(table):
                raise HexinferError("This packed weight cannot serve as a table. Pass a tensor.")
            table = panels_of(table, gated=False)[0].values
        copy = bind_prepare(self._target, table, Scheme(out.dtype), Prepared(out), selected=tokens)
        return _command([copy], min(len(tokens), len(out)))


@attrs.frozen
class TritonLinear:
    _target: Target

    def pack(self, parts: Sequence[Weight]) -> PackedWeight:
        return pack(self._target, parts, gated=False)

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
        panels = panels_of(weight, gated=False)
        check_linear(x, weight, out, norm, residual, rows)
        capacity = min(
            len(t) for t in (x if rows is None else rows, out, residual) if t is not None
        )
        steps, start = [], 0
        for panel in panels:
            place = (slice(capacity), slice(start, start + len(panel.values)))
            epilogue = Epilogue(out[place], None if residual is None else residual[place])
            steps += _bind_panel(self._target, x, panel, epilogue, norm, rows)
            start += len(panel.values)
        return _command(steps, capacity, selects=rows is not None)


@attrs.frozen
class TritonGatedLinear:
    _target: Target

    def pack(self, gate: Weight, up: Weight) -> PackedWeight:
        return pack(self._target, (gate, up), gated=True)

    def bind(
        self, x: Tensor, weight: PackedWeight, out: Tensor, *, norm: Norm | None = None
    ) -> Command:
        panels = panels_of(weight, gated=True)
        check_linear(x, weight, out, norm)
        target, out = self._target, out[: len(x)]
        if len(panels) == 1:
            return _command(_bind_panel(target, x, panels[0], Epilogue(out), norm), len(out))
        gate = target.scratch("gate", out.shape, torch.float32)
        steps = _bind_panel(target, x, panels[0], Epilogue(gate), norm)
        steps += _bind_panel(target, x, panels[1], Epilogue(out, gate=gate), norm)
        return _command(steps, len(out))


def _bind_panel(
    target: Target,
    x: Tensor,
    panel: Panel,
    epilogue: Epilogue,
    norm: Norm | None,
    selected: Tensor | None = None,
) -> list[Step]:
    scheme, rows = panel.scheme, len(epilogue.out)
    if scheme.inputs is None and norm is None and selected is None:
        return [bind_matmul(target, Prepared(x), panel, epilogue)]
    if scheme.inputs is None:
        dtype = x.dtype if x.dtype == scheme.dtype else torch.float32
        prepared = Prepared(target.scratch("input", (rows, x.shape[1]), dtype))
    else:
        prepared = Prepared(
            target.scratch("input", (rows, x.shape[1]), torch.int8),
            target.scratch("input scales", (rows,), torch.float32),
            target.scratch("input zero points", (rows,), torch.int32),
        )
    return [
        bind_prepare(target, x, scheme, prepared, norm, selected),
        bind_matmul(target, prepared, panel, epilogue),
    ]


def _command(steps: Sequence[Step], capacity: int, *, selects: bool = False) -> Command:
    def queue(shape: StepShape) -> None:
        if rows := within(shape.samples if selects else shape.tokens, capacity):
            for step in steps:
                step(rows)

    return DeviceCommand(queue)
