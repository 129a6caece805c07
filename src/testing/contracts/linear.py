"""The contracts of the embedding and linear ops."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import HexinferError, WeightFormat
from ...ports import GEGLU, GatedLinearOp, InputQuantization, Norm, StepShape, Weight
from ...ports.ops.linear import GATED_LINEAR
from ...ports.ops.name import OpName
from ..harness.harness import Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles import linear as oracle


class Sizes(NamedTuple):
    rows: int
    inputs: int
    outputs: int


RAGGED = {
    f"{sizes.rows}x{sizes.inputs}x{sizes.outputs}": sizes
    for sizes in (
        Sizes(3, 1, 5),
        Sizes(1, 17, 1),
        Sizes(7, 31, 33),
        Sizes(17, 33, 47),
        Sizes(70, 96, 130),
        Sizes(2, 4097, 19),
        Sizes(33, 256, 64),
    )
}


def float_weight(harness: Harness, outputs: int, inputs: int, *, bias: bool = False) -> Weight:
    return Weight(
        values=harness.normal(outputs, inputs, dtype=harness.weights, scale=inputs**-0.5),
        bias=harness.normal(outputs, dtype=torch.float32) if bias else None,
    )


def int8_weight(harness: Harness, outputs: int, inputs: int, scheme: InputQuantization) -> Weight:
    harness.needs(WeightFormat.W8A8)
    return Weight(
        values=harness.integers(-128, 128, outputs, inputs).to(torch.int8),
        scale=harness.between(0.005, 0.02, outputs) * inputs**-0.5,
        bias=harness.normal(outputs, dtype=torch.float32),
        inputs=scheme,
    )


def expect_layers(
    harness: Harness, x: Tensor, parts: Sequence[Weight], norm: Norm | None
) -> oracle.Expected:
    values, tolerances = zip(
        *(oracle.layer(x, part, norm, harness.eps) for part in parts), strict=True
    )
    return oracle.Expected(torch.cat(values, 1), torch.cat(tolerances, 1))


def hold_linear(
    harness: Harness, parts: Sequence[Weight], rows: int, norm: Norm | None = None
) -> None:
    """Binds once, then runs on `rows` rows, on one new row, and on none."""
    weight = harness.runtime.linear.pack(parts)
    x = harness.empty(rows + 1, parts[0].values.shape[1], strided=True)
    out = harness.empty(rows + 1, sum(len(part.values) for part in parts), strided=True)
    command = harness.runtime.linear.bind(x, weight, out, norm=norm)
    for count in (rows, 1):
        x.copy_(harness.normal(*x.shape))
        harness.run(command, StepShape(count), [out[:count]])
        assert_close("out", out[:count], *expect_layers(harness, x[:count], parts, norm))
    harness.run(command, StepShape(0))


def hold_gated(
    harness: Harness,
    gate: Weight,
    up: Weight,
    rows: int,
    norm: Norm | None = None,
    name: OpName[GatedLinearOp] = GATED_LINEAR,
) -> None:
    """As `hold_linear`."""
    outputs, inputs = gate.values.shape
    x, out = (
        harness.empty(rows + 1, inputs, strided=True),
        harness.empty(rows + 1, outputs, strided=True),
    )
    op = harness.runtime[name]
    command = op.bind(x, op.pack(gate, up), out, norm=norm)
    for count in (rows, 1):
        x.copy_(harness.normal(*x.shape))
        harness.run(command, StepShape(count), [out[:count]])
        halves = [oracle.layer(x[:count], part, norm, harness.eps) for part in (gate, up)]
        expected = oracle.gated(halves[0], halves[1], harness.eps, gelu=name == GEGLU)
        assert_close("out", out[:count], *expected)
    harness.run(command, StepShape(0))


class EmbedContract:
    @over(Axis.DTYPES, {"width1": 1, "width77": 77, "width1100": 1100})
    def test_embed_copies_each_tokens_row(self, harness: Harness, case: int) -> None:
        table = harness.normal(41, case, dtype=harness.weights)
        tokens, out = harness.ints([0] * 6), harness.empty(6, case, strided=True)
        command = harness.runtime.embed.bind(tokens, harness.put(table), out)
        for ids in ([40, 0, 7, 7, 23], [3, 39], []):
            tokens[: len(ids)] = torch.tensor(ids)
            harness.run(command, StepShape(len(ids)), [out[: len(ids)]])
            assert_close("out", out[: len(ids)], table[ids])

    @over(Axis.LINEAR)
    def test_embed_reads_a_tied_head_if_declared_and_refuses_it_if_it_cannot(
        self, harness: Harness
    ) -> None:
        head, embed = float_weight(harness, 70, 45), harness.runtime.embed
        packed, ids = harness.runtime.linear.pack([head]), [69, 0, 33, 64]
        tokens, out = harness.ints(ids), harness.empty(4, 45)
        declared = {
            each.name: each.shares_tied_weights for each in harness.platform.linear_backends
        }
        assert embed.reads(packed) == declared[harness.variant.linear_backend], (
            "embed.reads() disagrees with shares_tied_weights, so the plan's weights are wrong."
        )
        if embed.reads(packed):
            harness.run(embed.bind(tokens, packed, out), StepShape(4), [out])
            assert_close("out", out, head.values[ids])
        else:
            with pytest.raises(HexinferError):
                embed.bind(tokens, packed, out)


class LinearContract:
    @over(Axis.LINEAR, RAGGED, spread=True)
    def test_linear_matches_float64_at_ragged_sizes(self, harness: Harness, case: Sizes) -> None:
        hold_linear(harness, [float_weight(harness, case.outputs, case.inputs)], case.rows)

    @over(Axis.LINEAR)
    def test_linear_norms_its_input_and_sets_its_parts_side_by_side(self, harness: Harness) -> None:
        parts = [float_weight(harness, outputs, 72, bias=outputs != 7) for outputs in (50, 7, 18)]
        hold_linear(harness, parts, 5, harness.norm(72))

    @over(Axis.LINEAR, {"in_place": True, "apart": False})
    def test_linear_adds_a_residual(self, harness: Harness, case: bool) -> None:
        parts = [
            float_weight(harness, 21, 40, bias=True),
            int8_weight(harness, 16, 40, InputQuantization())
            if harness.has(WeightFormat.W8A8)
            else float_weight(harness, 16, 40),
        ]
        x, before = harness.put(harness.normal(6, 40)), harness.normal(6, 37)
        residual = harness.put(before, strided=True)
        out, op = residual if case else harness.empty(6, 37), harness.runtime.linear
        harness.run(op.bind(x, op.pack(parts), out, residual=residual), StepShape(5), [out[:5]])
        expected = oracle.added(expect_layers(harness, x[:5], parts, None), before[:5], harness.eps)
        assert_close("out", out[:5], *expected)

    @over(Axis.LINEAR, {"float": False, "int8": True})
    def test_linear_gives_float32_logits_for_the_selected_rows(
        self, harness: Harness, case: bool
    ) -> None:
        if case:
            harness.needs(WeightFormat.W8A8)
        parts, norm = (
            [attrs.evolve(float_weight(harness, 131, 64), quantize=case)],
            harness.norm(64),
        )
        x, rows = harness.put(harness.normal(9, 64), strided=True), harness.ints([0] * 5)
        out, op = harness.empty(5, 131, dtype=torch.float32), harness.runtime.linear
        command = op.bind(x, op.pack(parts), out, norm=norm, rows=rows)
        for chosen in ([8, 0, 3, 3], [5]):
            rows[: len(chosen)] = torch.tensor(chosen)
            harness.run(command, StepShape(9, 1, len(chosen)), [out[: len(chosen)]])
            assert_close("out", out[: len(chosen)], *expect_layers(harness, x[chosen], parts, norm))
        harness.run(command, StepShape(9, 1, 0))

    @over(Axis.LINEAR)
    def test_packing_copies_the_weights_and_reports_their_size(self, harness: Harness) -> None:
        part, op = float_weight(harness, 256, 128, bias=True), harness.runtime.linear
        x, out = harness.put(harness.normal(1, 128)), harness.empty(1, 256)
        expected, packed = expect_layers(harness, x, [part], None), op.pack([part])
        for tensor in (part.values, part.bias):
            assert tensor is not None
            tensor.fill_(torch.nan)
        harness.run(op.bind(x, packed, out), StepShape(1), [out])
        assert_close("out", out, *expected)
        assert (packed.outputs, packed.inputs) == (256, 128)
        widens = {each.name: each.widens_floats for each in harness.platform.linear_backends}
        size = 4 if widens[harness.variant.linear_backend] else harness.weights.itemsize
        assert packed.nbytes == pytest.approx(256 * (128 * size + 4), rel=0.02), (
            f"It packs into {packed.nbytes} bytes, which is not what the plan sets aside."
        )

    @over(Axis.LINEAR, RAGGED, spread=True)
    def test_gated_linear_matches_float64_at_ragged_sizes(
        self, harness: Harness, case: Sizes
    ) -> None:
        gate, up = (float_weight(harness, case.outputs, case.inputs, bias=b) for b in (True, False))
        hold_gated(
            harness, gate, up, case.rows, harness.norm(case.inputs) if case.rows % 2 else None
        )

    @over(Axis.INT8, {"silu": GATED_LINEAR, "gelu": GEGLU})
    def test_gated_linear_stays_finite_at_large_gates(
        self, harness: Harness, case: OpName[GatedLinearOp]
    ) -> None:
        gates = torch.tensor([[-1000.0], [-100.0], [0.0], [100.0], [1000.0]])
        gate, up = (Weight(values=each.to(harness.weights)) for each in (gates, torch.ones(5, 1)))
        op, out = harness.runtime[case], harness.empty(1, 5)
        x = harness.put(torch.ones(1, 1, dtype=harness.activations))
        harness.run(op.bind(x, op.pack(gate, up), out), StepShape(1), [out])
        assert_close("out", out, gates.T.clamp(min=0), 1e-3)
