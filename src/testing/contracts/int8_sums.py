"""The contract of the int8 sums op, with one process standing in for every rank."""

import itertools
from collections.abc import Sequence

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import WeightFormat
from ...domain.model.quantization.schemes import MAX_INT8_INPUTS
from ...ports import Command, InputQuantization, StepShape, Weight
from ..harness.harness import Harness, assert_close, bits
from ..harness.variants import Axis, over
from ..oracles import linear as oracle
from .int8 import SCHEMES
from .linear import float_weight, int8_weight
from .refusals import refuses

# Rows, outputs, and the edges of the shares.
_Shape = tuple[int, int, tuple[int, ...]]
_RAGGED: _Shape = (35, 47, (0, 1, 18, 83))
_ROTATED: dict[str, _Shape] = {
    "blocks_of_64": (35, 47, (0, 128, 192)),
    "blocks_of_8": (3, 33, (0, 16, 24, 40)),  # the first share alone would make a larger block
}


class _Ranks:
    """Binds every share once. `run` does the exchanges in between."""

    def __init__(self, harness: Harness, whole: Weight, edges: Sequence[int], rows: int) -> None:
        _needs_sums(harness)
        op, outputs, count = harness.runtime.int8_sums, len(whole.values), len(edges) - 1
        self._harness = harness
        self._steps: list[tuple[Command, Tensor]] = []
        self.x = harness.empty(rows, edges[-1], strided=True)
        self.out = harness.empty(rows, outputs, strided=True)
        self.total = harness.empty(rows, outputs, dtype=torch.int32, strided=True)
        extremes = harness.empty(rows, 2 * count, dtype=torch.float32, strided=True)
        self._sums = [harness.empty(rows, outputs, dtype=torch.int32) for _ in range(count)]
        for rank, (start, stop) in enumerate(itertools.pairwise(edges)):
            share, x = op.pack(whole, range(start, stop)), self.x[:, start:stop]
            own, sums = extremes[:, 2 * rank : 2 * rank + 2], self._sums[rank]
            self._steps.insert(0, (op.extremes(x, share, own), own))
            self._steps.append((op.sums(x, share, extremes, sums), sums))
        self._finish = op.finish(self.total, share, extremes, self.out, residual=self.out)

    def run(self, x: Tensor, residual: Tensor) -> Tensor:
        rows = len(x)
        self.x[:rows], self.out[:rows] = x, residual
        for command, written in self._steps:
            self._harness.run(command, StepShape(rows), [written[:rows]])
        self.total.copy_(torch.stack(self._sums).sum(0))
        self._harness.run(self._finish, StepShape(rows), [self.out[:rows]])
        return self.out[:rows]


def _needs_sums(harness: Harness) -> None:
    if "int8_sums" not in harness.platform.own_ops or not harness.has(WeightFormat.W8A8):
        pytest.skip("the adapter does not declare the int8 sums op")


def _hold_shares(harness: Harness, whole: Weight, shape: _Shape) -> None:
    """Runs a full step, one row and none."""
    rows, outputs, edges = shape
    ranks, linear = _Ranks(harness, whole, edges, rows + 1), harness.runtime.linear
    packed = linear.pack([whole])
    for count in (rows, 1):
        x, residual = harness.normal(count, edges[-1]), harness.normal(count, outputs)
        x[0, 0], x[-1, -1] = 9, -7  # so that no share has a row's range
        x[1:2] = 0
        found = ranks.run(x, residual)
        expected = oracle.added(oracle.layer(x, whole, None, harness.eps), residual, harness.eps)
        assert_close("out", found, *expected)
        alone = harness.put(residual)
        harness.run(
            linear.bind(harness.put(x), packed, alone, residual=alone), StepShape(count), [alone]
        )
        assert bits(found).equal(bits(alone)), "The shares differ from the whole layer's bits."
    ranks.run(x[:0], residual[:0])


class Int8SumsContract:
    @over(Axis.INT8, SCHEMES)
    def test_int8_shares_add_up_to_the_whole_layer(
        self, harness: Harness, case: InputQuantization
    ) -> None:
        _, outputs, edges = _RAGGED
        _hold_shares(harness, int8_weight(harness, outputs, edges[-1], case), _RAGGED)

    @over(Axis.LINEAR, _ROTATED, spread=True)
    def test_int8_shares_are_rotated_and_scaled_as_whole_rows(
        self, harness: Harness, case: _Shape
    ) -> None:
        _, outputs, edges = case
        whole = attrs.evolve(float_weight(harness, outputs, edges[-1], bias=True), quantize=True)
        _hold_shares(harness, whole, case)

    @over(Axis.INT8)
    def test_int8_shares_give_sums_that_float32_cannot_hold(self, harness: Harness) -> None:
        inputs = MAX_INT8_INPUTS
        x, values = harness.integers(200, 256, 2, inputs), harness.integers(100, 128, 3, inputs)
        scheme = InputQuantization(scale=1.0, zero_point=-128, symmetric=False)
        whole = Weight(values=values.to(torch.int8), scale=torch.full((3,), 1e-6), inputs=scheme)
        ranks = _Ranks(harness, whole, (0, inputs // 2 + 1, inputs), 2)
        ranks.run(x, torch.zeros(2, 3))
        assert_close("The total", ranks.total, x.long() @ values.long().T)

    @over(Axis.INT8, {name: SCHEMES[name] for name in ("dynamic", "static")})
    def test_an_int8_share_that_is_not_finite_spoils_its_row(
        self, harness: Harness, case: InputQuantization
    ) -> None:
        ranks, x = (
            _Ranks(harness, int8_weight(harness, 5, 40, case), (0, 20, 40), 4),
            harness.normal(4, 40),
        )
        x[0, 3], x[1, 39], x[2, 20] = torch.nan, torch.inf, -torch.inf
        found = ranks.run(x, torch.zeros(4, 5))
        assert found[:3].isnan().all() and found[3].isfinite().all()

    @over(Axis.INT8)
    def test_int8_shares_refuse_what_does_not_fit(self, harness: Harness) -> None:
        _needs_sums(harness)
        op, linear = harness.runtime.int8_sums, harness.runtime.linear
        whole, floats = (
            int8_weight(harness, 8, 32, InputQuantization()),
            float_weight(harness, 8, 32),
        )
        share, rotated = op.pack(whole, range(16)), attrs.evolve(floats, quantize=True)
        other = linear.pack([int8_weight(harness, 8, 16, InputQuantization())])
        x, out = harness.put(harness.normal(4, 16)), harness.empty(4, 8)
        pair, seen = (harness.put(torch.ones(4, width)) for width in (2, 4))
        sums, four = harness.put(harness.integers(0, 9, 4, 8)), StepShape(4)
        refuses(
            {
                "a float layer": lambda: op.pack(floats, range(16)),
                "no inputs": lambda: op.pack(whole, range(0)),
                "inputs past the layer's": lambda: op.pack(whole, range(16, 33)),
                "half a rotation block": lambda: op.pack(rotated, range(16)),
                "the linear op's weight": lambda: op.extremes(x, other, pair),
                "a share as a layer": lambda: linear.bind(x, share, out),
                "a narrow x in extremes": lambda: op.extremes(x[:, 1:], share, pair),
                "a narrow x in sums": lambda: op.sums(x[:, 1:], share, seen, sums),
                "one extreme": lambda: op.extremes(x, share, pair[:, :1]),
                "x as its extremes": lambda: op.extremes(x, share, x.view(torch.float32)[:, :2]),
                "x as its sums": lambda: op.sums(x, share, seen, x.view(torch.int32)[:, :8]),
                "sums as out": lambda: op.finish(sums, share, seen, sums.view(out.dtype)[:, :8]),
                "no extremes": lambda: op.sums(x, share, seen[:, :0], sums),
                "int32 extremes": lambda: op.finish(sums, share, seen.int(), out),
                "float sums": lambda: op.sums(x, share, seen, sums.float()),
                "narrow sums": lambda: op.sums(x, share, seen, sums[:, 1:]),
                "a narrow total": lambda: op.finish(sums[:, 1:], share, seen, out),
                "a narrow out": lambda: op.finish(sums, share, seen, out[:, 1:]),
                "a narrow residual": lambda: op.finish(sums, share, seen, out, residual=pair),
                "too few rows of x": lambda: op.extremes(x[:3], share, pair).run(four),
                "too few rows to measure into": lambda: op.extremes(x, share, pair[:3]).run(four),
                "too few extremes in sums": lambda: op.sums(x, share, seen[:3], sums).run(four),
                "too few extremes in finish": lambda: op.finish(sums, share, seen[:3], out).run(
                    four
                ),
                "too few rows of sums": lambda: op.finish(sums[:3], share, seen, out).run(four),
            }
        )
