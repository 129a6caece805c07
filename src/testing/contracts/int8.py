"""The contracts of int8 layers: rounding, saturation, exact sums, and each scale kept."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ...domain.model.quantization.schemes import MAX_INT8_INPUTS
from ...ports import InputQuantization, StepShape, Weight
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from .linear import RAGGED, Sizes, float_weight, hold_gated, hold_linear, int8_weight

SCHEMES = {
    "dynamic": InputQuantization(),
    "dynamic_asymmetric": InputQuantization(symmetric=False),
    "static": InputQuantization(scale=1 / 64),
    "static_asymmetric": InputQuantization(scale=0.0173, zero_point=-19, symmetric=False),
}


class _Sum(NamedTuple):
    inputs: int
    factor: int
    total: int


def _multiply(
    harness: Harness, x: Tensor, values: Tensor, scheme: InputQuantization, scale: float = 1
) -> Tensor:
    """The product in float32, which selecting rows allows whatever the activations are."""
    part = Weight(
        values=values.to(torch.int8), scale=torch.full((len(values),), float(scale)), inputs=scheme
    )
    op, out = harness.runtime.linear, harness.empty(len(x), len(values), dtype=torch.float32)
    bound = harness.put(x.to(harness.activations))
    command = op.bind(bound, op.pack([part]), out, rows=harness.ints(range(len(x))))
    harness.run(command, StepShape(len(x), 1, len(x)), [out])
    return out


class Int8Contract:
    @over(Axis.INT8)
    def test_int8_rounds_ties_to_even_and_saturates(self, harness: Harness) -> None:
        x = torch.tensor([[0.5, 1.5, 2.5, -2.5, 200, -200]])
        out = _multiply(harness, x, torch.eye(6), InputQuantization(scale=1.0))
        assert_close("out", out, torch.tensor([0, 2, 2, -2, 127, -128]))

    @over(Axis.INT8)
    def test_int8_rounds_before_it_adds_the_zero_point(self, harness: Harness) -> None:
        x = torch.tensor([[0.5, 1.5, -0.5, 126, -140, 60_000, -60_000]])
        scheme = InputQuantization(scale=1.0, zero_point=3, symmetric=False)
        out = _multiply(harness, x, torch.eye(7), scheme)
        assert_close("out", out, torch.tensor([0, 2, 0, 124, -131, 124, -131]))

    @over(Axis.INT8)
    def test_dynamic_int8_rounds_ties_to_even(self, harness: Harness) -> None:
        x = torch.tensor([[127, 0.5, 1.5, 2.5, -2.5, -127]])
        out = _multiply(harness, x, torch.eye(6), InputQuantization())
        assert_close("out", out, torch.tensor([127, 0, 2, 2, -2, -127]))

    @over(Axis.INT8)
    def test_dynamic_asymmetric_int8_spans_a_range_that_includes_zero(
        self, harness: Harness
    ) -> None:
        x = torch.tensor([[-1, 0, 1.55], [255, 100.5, 51.5], [-255, -100.5, -51.5]])
        out = _multiply(
            harness, x, torch.tensor([[1, 2, 3]]), InputQuantization(symmetric=False), 0.5
        )
        tolerance = torch.tensor([[2 * harness.eps + 8 * EPS32], [0], [0]])
        assert_close("out", out, torch.tensor([[1.825], [305.5], [-305.5]]), tolerance)

    @over(Axis.INT8, {"576": _Sum(576, 127, 9_290_304), "4097": _Sum(4097, -128, 67_125_248)})
    def test_int8_sums_never_saturate(self, harness: Harness, case: _Sum) -> None:
        for rows in (1, 20):  # kernels for one row and for many often differ
            x, values = (torch.full((each, case.inputs), case.factor) for each in (rows, 3))
            out = _multiply(harness, x, values, InputQuantization(scale=1.0))
            assert_close("out", out, torch.tensor(case.total))

    @over(Axis.INT8)
    def test_int8_sums_are_exact_beyond_what_float32_holds(self, harness: Harness) -> None:
        inputs = MAX_INT8_INPUTS
        x = torch.stack(
            [harness.integers(200, 256, inputs // 2).repeat(2), torch.full([inputs], 255)]
        )
        x = torch.cat([x, (torch.arange(inputs) == 5)[None]])
        # The first output climbs to 10^9 and then cancels to a small number.
        rising = harness.integers(100, 128, inputs // 2)
        values = torch.stack([torch.cat([rising, -rising]), torch.full([inputs], -128)])
        values[0, 0] -= 1
        scheme = InputQuantization(scale=1.0, zero_point=-128, symmetric=False)
        assert_close("out", _multiply(harness, x, values, scheme), (x @ values.T).float())

    @over(Axis.INT8, SCHEMES)
    def test_an_all_zero_row_gives_the_bias(
        self, harness: Harness, case: InputQuantization
    ) -> None:
        part, op = int8_weight(harness, 19, 33, case), harness.runtime.linear
        x, out = harness.put(torch.zeros(2, 33, dtype=harness.activations)), harness.empty(2, 19)
        harness.run(op.bind(x, op.pack([part]), out), StepShape(2), [out])
        assert part.bias is not None
        assert_close("out", out, part.bias, part.bias.abs() * harness.eps)

    @over(Axis.INT8, RAGGED, spread=True)
    def test_int8_parts_keep_their_own_schemes_at_ragged_sizes(
        self, harness: Harness, case: Sizes
    ) -> None:
        parts = [int8_weight(harness, case.outputs, case.inputs, each) for each in SCHEMES.values()]
        hold_linear(harness, parts, case.rows)

    @over(Axis.INT8)
    def test_int8_and_float_parts_share_one_norm(self, harness: Harness) -> None:
        parts = [int8_weight(harness, 20, 96, SCHEMES[name]) for name in ("dynamic", "static")]
        hold_linear(
            harness, [parts[0], float_weight(harness, 9, 96), parts[1]], 4, harness.norm(96)
        )

    @over(Axis.LINEAR, RAGGED | {"5x40x9": Sizes(5, 40, 9)}, spread=True)
    def test_quantising_at_load_rotates_weights_and_inputs(
        self, harness: Harness, case: Sizes
    ) -> None:
        part = float_weight(harness, case.outputs, case.inputs, bias=True)
        part.values[-1] *= case.outputs == 1  # a row of zeros has no scale to divide by
        hold_linear(harness, [attrs.evolve(part, quantize=True)], case.rows)

    @over(Axis.INT8)
    def test_gate_and_up_keep_their_own_static_scales(self, harness: Harness) -> None:
        gate, up = (
            Weight(
                values=harness.integers(-8, 9, 35, 33).to(torch.int8),
                scale=torch.full((35,), weight_scale),
                inputs=InputQuantization(scale=input_scale),
            )
            for weight_scale, input_scale in ((0.1, 0.02), (0.2, 0.05))
        )
        hold_gated(harness, gate, up, 6)

    @over(Axis.INT8, {"both_at_load": True, "float_gate": False})
    def test_gated_linear_takes_int8_parts(self, harness: Harness, case: bool) -> None:
        gate, up = (attrs.evolve(float_weight(harness, 50, 128), quantize=q) for q in (case, True))
        hold_gated(harness, gate, up, 19, harness.norm(128))
