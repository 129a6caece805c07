"""The device's slots for adapters, beside each matmul."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...domain.dtypes import DType
from ...domain.model.lora import PANEL, panels_of
from ...domain.model.spec import LinearSpec
from ...domain.planning.lora import held_outputs
from ...domain.planning.plan import Plan
from ...ports.ops.lora import LoraOp, LoraWeights
from ..loading.balance import Gains
from ..loading.layers import by_rank, in_head_order
from ..parallel.lora import SplitLora
from .adapter import Factors

if TYPE_CHECKING:
    from torch import Tensor


class _Place(NamedTuple):
    """One layer's views of its matmul's tensors, each by slot."""

    layer: LinearSpec
    gains: Gains
    a: Tensor
    b: Tensor
    ranks: Tensor


class LoraSlots:
    def __init__(self, op: LoraOp, plan: Plan) -> None:
        self._op, self._plan = op, plan
        self._places: dict[str, list[_Place]] = {}
        self._ranks: list[Tensor] = []

    def reserve(
        self, layers: Sequence[LinearSpec], gains: Mapping[LinearSpec, Gains]
    ) -> LoraWeights:
        """Empty slots for one matmul."""
        plan, zeros, first = self._plan, self._op.zeros, layers[0]
        slots, rank = plan.options.max_loras, plan.options.max_lora_rank
        outputs = tuple(len(held_outputs(layer, plan.sharding)) for layer in layers)
        panels = [panels_of(each) for each in outputs]
        a = zeros((slots, len(layers), rank, first.inputs), plan.dtype)
        b = zeros((slots, sum(panels), rank, PANEL), plan.dtype)
        ranks = zeros((slots, len(layers)), DType.INT32)
        self._ranks.append(ranks)
        for layer, *views in zip(
            layers, a.unbind(1), b.split(panels, 1), ranks.unbind(1), strict=True
        ):
            place = _Place(layer, gains.get(layer, Gains()), *views)
            self._places.setdefault(layer.name, []).append(place)
        if plan.ranks > 1 and first.split and first.split.inputs:
            shares = plan.sharding.shares(first)[1]
            return SplitLora(
                outputs=outputs,
                a=a,
                b=b,
                ranks=ranks,
                input_shares=shares,
                input_tiles=first.split.tiles,
            )
        return LoraWeights(outputs=outputs, a=a, b=b, ranks=ranks)

    def clear(self, slot: int) -> None:
        for ranks in self._ranks:
            ranks[slot].zero_()

    def put(self, slot: int, name: str, factors: Factors) -> None:
        """A and B are cut, rescaled and reordered as the layer was, if this stage holds it."""
        from torch.nn.functional import pad

        for layer, gains, a_slots, b_slots, ranks in self._places.get(name, ()):
            rows = held_outputs(layer, self._plan.sharding)
            a, b = _as_tiled(factors.a, _own_outputs(factors.b, layer), layer, self._plan.ranks)
            b = b[:, rows.start : rows.stop]
            if gains.columns is not None:
                a = a * gains.columns
            if gains.rows is not None:
                b = b / gains.rows[rows.start : rows.stop]
            b = in_head_order(b.to(b_slots.device).T, layer.head_order).T
            panels = pad(b, (0, -len(rows) % PANEL)).unflatten(1, (-1, PANEL))
            a_slots[slot, : len(a)].copy_(a)
            b_slots[slot, :, : len(a)].copy_(panels.transpose(0, 1))
            ranks[slot].fill_(len(a))


def _as_tiled(a: Tensor, b: Tensor, layer: LinearSpec, ranks: int) -> tuple[Tensor, Tensor]:
    """An adapter keeps the value heads of a key head together, where a GGUF file has tiles."""
    if (split := layer.split) is None or split.tiles == 1:
        return a, b
    heads = (a if split.inputs else b).unflatten(1, (-1, split.tiles, split.head_size))
    tiled = heads.transpose(1, 2).flatten(1)
    return (tiled, b) if split.inputs else (a, by_rank(tiled.T, split.tiles, ranks).T)


def _own_outputs(b: Tensor, layer: LinearSpec) -> Tensor:
    """Its columns of a stored tensor that may hold several layers."""
    first, runs = layer.stacked[0] if layer.stacked else 0, layer.runs
    by_run: Tensor = b.unflatten(1, (runs, -1))
    return by_run[:, :, first // runs : (first + layer.outputs) // runs].flatten(1)
