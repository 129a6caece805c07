"""The LoRA op."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from .....domain.dtypes import DType
from .....domain.model.lora import PANEL, panels_of
from .....ports import Command, Norm
from .....ports.ops.lora import LoraWeights, check_lora
from ..arguments import matrix, triton_dtype
from ..kernels.lora import RANKS, expand, shrink
from ..launch import Launch, Step, by_rows, pieces, power_of_two, rows_command
from ..target import Target

_OUTPUTS = 128
_DEPTH_BYTES = 512
# By the fewest rows that each serves: a tile's rows, and the most programs to share its inputs.
_TILES = {1: (16, 16), 129: (32, 4), 1025: (64, 1)}


@attrs.frozen
class TritonLora:
    _target: Target

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._target.device.zeros(shape, dtype)

    def bind(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
    ) -> Command:
        check_lora(x, weights, slots, out, norm)
        return _Job(self._target, x, weights, slots, out, norm).command()

    def bind_gated(
        self,
        x: Tensor,
        weights: LoraWeights,
        slots: Tensor,
        base: Tensor,
        out: Tensor,
        *,
        norm: Norm | None = None,
        gelu: bool = False,
    ) -> Command:
        check_lora(x, weights, slots, base, norm, out)
        return _Job(self._target, x, weights, slots, base, norm, out, gelu).command()


@attrs.frozen(eq=False)
class _Job:
    target: Target
    x: Tensor
    weights: LoraWeights
    slots: Tensor
    base: Tensor
    norm: Norm | None
    gated: Tensor | None = None
    gelu: bool = False

    def command(self) -> Command:
        tensors = (self.x, self.slots, self.base, self.gated)
        capacity = min(len(each) for each in tensors if each is not None)
        outputs = self.weights.outputs
        listed = torch.tensor(_spans(outputs if self.gated is None else outputs[:1]))
        spans = self.target.zeros(listed.shape, torch.int32).copy_(listed)
        ends = [*list(_TILES)[1:], capacity + 1]
        steps = {
            fewest: self._step(spans, min(end - 1, capacity), *tiles)
            for (fewest, tiles), end in zip(_TILES.items(), ends, strict=True)
            if fewest <= capacity
        }
        return rows_command([by_rows(steps)], capacity)

    def _step(self, spans: Tensor, capacity: int, tile_rows: int, most_splits: int) -> Step:
        target, weights, norm = self.target, self.weights, self.norm
        slots, layers, most, inputs = weights.a.shape
        operand = self.x.dtype if self.x.dtype == weights.a.dtype else torch.float32
        depth = min(_DEPTH_BYTES // operand.itemsize, max(32, power_of_two(inputs)))
        splits = min(most_splits, power_of_two(pieces(inputs, depth)))
        groups = pieces(most, RANKS.value)
        squares = target.scratch("lora squares", (capacity, layers, splits), torch.float32)
        shared = {
            "sums": target.scratch("lora", (*squares.shape, groups, RANKS.value), torch.float32),
            "squares": squares if norm else None,
            "slots": self.slots,
            "ranks": weights.ranks,
            "K": inputs,
            "SLOTS": slots,
            "LAYERS": layers,
            "MOST": most,
            "OPERAND": triton_dtype(operand),
            "ROWS": tile_rows,
            "SPLITS": splits,
            "PDL": target.tuning.pdl,
        }
        shrinks = Launch(
            shrink,
            warps=4,
            stages=1,
            x=matrix(self.x),
            norm=norm and norm.weight,
            a=weights.a,
            DEPTH=depth,
            **shared,
        )
        expands = Launch(
            expand,
            warps=4 if tile_rows < 64 else 8,
            stages=1,
            eps=float(norm.eps if norm else 0),
            b=weights.b,
            spans=spans,
            base=matrix(self.base),
            out=matrix(self.gated),
            PANELS=weights.b.shape[1],
            SPANS=len(spans),
            ALIGNED=math.gcd(8, *weights.outputs),
            INNER=weights.outputs[0],
            GELU=self.gelu,
            OUTPUTS=_OUTPUTS,
            **shared,
        )

        def step(rows: int) -> None:
            turns = pieces(rows, tile_rows) * min(rows, tile_rows, slots + 1)
            shrinks(turns * layers * groups * splits, rows)
            expands(turns * len(spans), rows)

        return step


def _spans(outputs: Sequence[int]) -> list[tuple[int, int, int, int]]:
    """As `expand` reads them."""
    return [
        (
            layer,
            sum(map(panels_of, outputs[:layer])) + first // PANEL,
            sum(outputs[:layer]) + first,
            min(_OUTPUTS, width - first),
        )
        for layer, width in enumerate(outputs)
        for first in range(0, width, _OUTPUTS)
    ]


def create(target: Target) -> TritonLora:
    return TritonLora(target)
