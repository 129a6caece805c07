"""The contracts of the embedding and linear ops."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import HexinferError
from ...ports import InputQuantization, Norm, StepShape, Weight
from ..harness.harness import Rig, assert_close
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


def float_weight(rig: Rig, outputs: int, inputs: int, *, bias: bool = False) -> Weight:
    return Weight(
        values=rig.normal(outputs, inputs, dtype=rig.weights, scale=inputs**-0.5),
        bias=rig.normal(outputs, dtype=torch.float32) if bias else None,
    )


def int8_weight(rig: Rig, outputs: int, inputs: int, scheme: InputQuantization) -> Weight:
    return Weight(
        values=rig.integers(-128, 128, outputs, inputs).to(torch.int8),
        scale=rig.between(0.005, 0.02, outputs) * inputs**-0.5,
        bias=rig.normal(outputs, dtype=torch.float32),
        inputs=scheme,
    )


def expect_layers(
    rig: Rig, x: Tensor, parts: Sequence[Weight], norm: Norm | None
) -> oracle.Expected:
    values, tolerances = zip(*(oracle.layer(x, part, norm, rig.eps) for part in parts), strict=True)
    return oracle.Expected(torch.cat(values, 1), torch.cat(tolerances, 1))


def hold_linear(rig: Rig, parts: Sequence[Weight], rows: int, norm: Norm | None = None) -> None:
    """Binds once, then runs on `rows` rows, on one new row, and on none."""
    weight = rig.runtime.linear.pack(parts)
    x = rig.empty(rows + 1, parts[0].values.shape[1], strided=True)
    out = rig.empty(rows + 1, sum(len(part.values) for part in parts), strided=True)
    command = rig.runtime.linear.bind(x, weight, out, norm=norm)
    for count in (rows, 1):
        x.copy_(rig.normal(*x.shape))
        rig.run(command, StepShape(count), [out[:count]])
        assert_close("out", out[:count], *expect_layers(rig, x[:count], parts, norm))
    rig.run(command, StepShape(0))


def hold_gated(rig: Rig, gate: Weight, up: Weight, rows: int, norm: Norm | None = None) -> None:
    """As `hold_linear`."""
    outputs, inputs = gate.values.shape
    x, out = rig.empty(rows + 1, inputs, strided=True), rig.empty(rows + 1, outputs, strided=True)
    op = rig.runtime.gated_linear
    command = op.bind(x, op.pack(gate, up), out, norm=norm)
    for count in (rows, 1):
        x.copy_(rig.normal(*x.shape))
        rig.run(command, StepShape(count), [out[:count]])
        halves = [oracle.layer(x[:count], part, norm, rig.eps) for part in (gate, up)]
        assert_close("out", out[:count], *oracle.gated(halves[0], halves[1], rig.eps))
    rig.run(command, StepShape(0))


class EmbedContract:
    @over(Axis.DTYPES, {"width1": 1, "width77": 77, "width1100": 1100})
    def test_embed_copies_each_tokens_row(self, rig: Rig, case: int) -> None:
        table = rig.normal(41, case, dtype=rig.weights)
        tokens, out = rig.ints([0] * 6), rig.empty(6, case, strided=True)
        command = rig.runtime.embed.bind(tokens, rig.put(table), out)
        for ids in ([40, 0, 7, 7, 23], [3, 39], []):
            tokens[: len(ids)] = torch.tensor(ids)
            rig.run(command, StepShape(len(ids)), [out[: len(ids)]])
            assert_close("out", out[: len(ids)], table[ids])

    @over(Axis.LINEAR)
    def test_embed_reads_a_tied_head_if_declared_and_refuses_it_if_it_cannot(
        self, rig: Rig
    ) -> None:
        head, embed = float_weight(rig, 70, 45), rig.runtime.embed
        packed, ids = rig.runtime.linear.pack([head]), [69, 0, 33, 64]
        tokens, out = rig.ints(ids), rig.empty(4, 45)
        declared = {each.name: each.shares_tied_weights for each in rig.platform.linear_backends}
        assert embed.reads(packed) == declared[rig.variant.linear_backend], (
            "embed.reads() disagrees with shares_tied_weights, so the plan's weights are wrong."
        )
        if embed.reads(packed):
            rig.run(embed.bind(tokens, packed, out), StepShape(4), [out])
            assert_close("out", out, head.values[ids])
        else:
            with pytest.raises(HexinferError):
                embed.bind(tokens, packed, out)


class LinearContract:
    @over(Axis.LINEAR, RAGGED, spread=True)
    def test_linear_matches_float64_at_ragged_sizes(self, rig: Rig, case: Sizes) -> None:
        hold_linear(rig, [float_weight(rig, case.outputs, case.inputs)], case.rows)

    @over(Axis.LINEAR)
    def test_linear_norms_its_input_and_sets_its_parts_side_by_side(self, rig: Rig) -> None:
        parts = [float_weight(rig, outputs, 72, bias=outputs != 7) for outputs in (50, 7, 18)]
        hold_linear(rig, parts, 5, rig.norm(72))

    @over(Axis.LINEAR, {"in_place": True, "apart": False})
    def test_linear_adds_a_residual(self, rig: Rig, case: bool) -> None:
        parts = [
            float_weight(rig, 21, 40, bias=True),
            int8_weight(rig, 16, 40, InputQuantization()),
        ]
        x, before = rig.put(rig.normal(6, 40)), rig.normal(6, 37)
        residual = rig.put(before, strided=True)
        out, op = residual if case else rig.empty(6, 37), rig.runtime.linear
        rig.run(op.bind(x, op.pack(parts), out, residual=residual), StepShape(5), [out[:5]])
        expected = oracle.added(expect_layers(rig, x[:5], parts, None), before[:5], rig.eps)
        assert_close("out", out[:5], *expected)

    @over(Axis.LINEAR, {"float": False, "int8": True})
    def test_linear_gives_float32_logits_for_the_selected_rows(self, rig: Rig, case: bool) -> None:
        parts, norm = [attrs.evolve(float_weight(rig, 131, 64), quantize=case)], rig.norm(64)
        x, rows = rig.put(rig.normal(9, 64), strided=True), rig.ints([0] * 5)
        out, op = rig.empty(5, 131, dtype=torch.float32), rig.runtime.linear
        command = op.bind(x, op.pack(parts), out, norm=norm, rows=rows)
        for chosen in ([8, 0, 3, 3], [5]):
            rows[: len(chosen)] = torch.tensor(chosen)
            rig.run(command, StepShape(9, 1, len(chosen)), [out[: len(chosen)]])
            assert_close("out", out[: len(chosen)], *expect_layers(rig, x[chosen], parts, norm))
        rig.run(command, StepShape(9, 1, 0))

    @over(Axis.LINEAR)
    def test_packing_copies_the_weights_and_reports_their_size(self, rig: Rig) -> None:
        part, op = float_weight(rig, 256, 128, bias=True), rig.runtime.linear
        x, out = rig.put(rig.normal(1, 128)), rig.empty(1, 256)
        expected, packed = expect_layers(rig, x, [part], None), op.pack([part])
        for tensor in (part.values, part.bias):
            assert tensor is not None
            tensor.fill_(torch.nan)
        rig.run(op.bind(x, packed, out), StepShape(1), [out])
        assert_close("out", out, *expected)
        assert (packed.outputs, packed.inputs) == (256, 128)
        widens = {each.name: each.widens_floats for each in rig.platform.linear_backends}
        size = 4 if widens[rig.variant.linear_backend] else rig.weights.itemsize
        assert packed.nbytes == pytest.approx(256 * (128 * size + 4), rel=0.02), (
            f"It packs into {packed.nbytes} bytes, which is not what the plan sets aside."
        )

    @over(Axis.LINEAR, RAGGED, spread=True)
    def test_gated_linear_matches_float64_at_ragged_sizes(self, rig: Rig, case: Sizes) -> None:
        gate, up = (float_weight(rig, case.outputs, case.inputs, bias=b) for b in (True, False))
        hold_gated(rig, gate, up, case.rows, rig.norm(case.inputs) if case.rows % 2 else None)

    @over(Axis.INT8)
    def test_gated_linear_stays_finite_at_large_gates(self, rig: Rig) -> None:
        gates = torch.tensor([[-1000.0], [-100.0], [0.0], [100.0], [1000.0]])
        gate, up = (Weight(values=each.to(rig.weights)) for each in (gates, torch.ones(5, 1)))
        op, out = rig.runtime.gated_linear, rig.empty(1, 5)
        x = rig.put(torch.ones(1, 1, dtype=rig.activations))
        rig.run(op.bind(x, op.pack(gate, up), out), StepShape(1), [out])
        assert_close("out", out, gates.T.clamp(min=0), 1e-3)
