"""The contracts of grouped and FP8 weights."""

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import (
    DType,
    ExpertsSpec,
    GroupFormat,
    HexinferError,
    Offsets,
    Subscales,
    WeightFormat,
)
from ...domain.model.groups import INPUT_GROUP
from ...domain.model.quantization.at_load import FP8, W4, W6
from ...ports import QUANTIZE, Expert, Groups, StepShape, Weight
from ...ports.tensors import torch_dtype
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles import linear as oracle
from .experts import CLAMP, Mixture, float_experts, hold_experts
from .linear import RAGGED, Sizes, expect_layers, float_weight, hold_gated, hold_linear

_LEVELS = (-128, -97, -70, -51, -36, -20, -9, 0, 3, 12, 27, 40, 58, 77, 101, 127)
_DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
_K = GroupFormat(bits=4, block=256, subscales=Subscales.INT8)
FORMATS = {
    "q4_0": GroupFormat(bits=4, signed=True),
    "q5_1": GroupFormat(bits=5, offsets=Offsets.MINIMUMS),
    "q8_0": GroupFormat(bits=8, signed=True),
    "q2_k": attrs.evolve(_K, bits=2, group=16, offsets=Offsets.MINIMUMS),
    "q3_k": attrs.evolve(_K, bits=3, group=16, signed=True),
    "q4_k": attrs.evolve(_K, offsets=Offsets.MINIMUMS),
    "q6_k": attrs.evolve(_K, bits=6, group=16, signed=True),
    "iq4_xs": attrs.evolve(_K, levels=_LEVELS),
    "mxfp4": GroupFormat(bits=4, levels=_DOUBLED_E2M1, scales=None, subscales=Subscales.E8M0),
    "nvfp4": attrs.evolve(
        _K, levels=_DOUBLED_E2M1, group=16, scales=DType.FLOAT32, subscales=Subscales.E4M3
    ),
    "awq": GroupFormat(bits=4, group=128, scales=DType.BFLOAT16, offsets=Offsets.ZERO_POINTS),
    "gptq8": GroupFormat(bits=8, group=64, offsets=Offsets.ZERO_POINTS),
    "fp8_block": GroupFormat(bits=8, fp8=True, group=128, scales=DType.FLOAT32),
}
_SUBSCALES = {Subscales.INT8: (0, 256), Subscales.E4M3: (40, 80), Subscales.E8M0: (118, 123)}
_TYPICAL = {None: 1, Subscales.INT8: 64, Subscales.E4M3: 2, Subscales.E8M0: 1}
# The formats of gate, up and down. None is a float layer.
_EXPERTS = {
    "k_quants": ("q4_k", "q4_k", "q6_k"),
    "unlike": ("mxfp4", "fp8_block", None),
    "ordered": ("awq",) * 3,
    "rotated": ("q4_0",) * 3,
    "clamped": ("mxfp4",) * 3,
    "clamped_unlike": ("mxfp4", None, "q8_0"),
}


def grouped_weight(harness: Harness, outputs: int, inputs: int, form: GroupFormat) -> Weight:
    harness.needs(WeightFormat.FP8 if form.fp8 else WeightFormat.GROUPED)

    def small(low: int, high: int, span: int) -> Tensor:
        return harness.integers(low, high, outputs, -(-inputs // span)).to(torch.uint8)

    def floats(size: float) -> Tensor | None:
        values = harness.normal(outputs, -(-inputs // form.block), dtype=torch.float32) * size
        return values.to(torch_dtype(form.scales)) if form.scales else None

    codes, top = small(0, 1 << form.bits, 1), max(form.levels, default=1 << form.bits)
    if form.fp8:
        codes[codes & 127 == 127] = 0  # NaN
    size = 2 * inputs**-0.5 / _TYPICAL[form.subscales]
    most = 1 << form.bits if form.offsets is Offsets.ZERO_POINTS else 64
    groups = Groups(
        format=form,
        scales=floats(size / top),
        minimums=floats(size) if form.has_minimums else None,
        subscales=small(*_SUBSCALES[form.subscales], form.group) if form.subscales else None,
        subminimums=small(0, most, form.group) if form.has_subminimums else None,
    )
    return Weight(values=codes, groups=groups, bias=harness.normal(outputs, dtype=torch.float32))


def _with(weight: Weight, **changes: object) -> Weight:
    assert weight.groups
    return attrs.evolve(weight, groups=attrs.evolve(weight.groups, **changes))  # type: ignore[arg-type]


class GroupsContract:
    @over(Axis.INT8, FORMATS, spread=True)
    def test_each_format_is_exact_on_inputs_that_int8_holds(
        self, harness: Harness, case: GroupFormat
    ) -> None:
        part, op = grouped_weight(harness, 45, 600, case), harness.runtime.linear
        assert part.groups
        assert part.bias is not None
        whole = harness.integers(-127, 128, 19, 600)
        whole[:, ::INPUT_GROUP] = 127
        steps = 2.0 ** harness.integers(-8, -4, 19, 19).repeat_interleave(INPUT_GROUP, 1)[:, :600]
        given = (whole * steps).double()
        x, out = harness.put(given.to(harness.activations), strided=True), harness.empty(19, 45)
        values, sizes = oracle.dequantized(part.values, part.groups)
        expected = given @ values.T + part.bias
        rounding = 3 * (given**2 @ sizes.T**2).sqrt() + expected.abs()
        tolerance = harness.eps * rounding + 8 * EPS32 * (given.abs() @ sizes.T)
        command = op.bind(x, op.pack([part]), out)
        for rows in (1, 3, 19):
            harness.run(command, StepShape(rows), [out[:rows]])
            assert_close("out", out[:rows], expected[:rows], tolerance[:rows])

    @over(Axis.INT8, RAGGED, spread=True)
    def test_grouped_layers_match_float64_at_ragged_sizes(
        self, harness: Harness, case: Sizes
    ) -> None:
        form = FORMATS[("q4_k", "q6_k", "q4_0")[case.inputs % 3]]
        hold_linear(harness, [grouped_weight(harness, case.outputs, case.inputs, form)], case.rows)

    @over(Axis.INT8, spread=True)
    def test_a_fused_layer_mixes_formats_orders_and_rotations(self, harness: Harness) -> None:
        plain, ordered, rotated = (
            grouped_weight(harness, outputs, 320, FORMATS[name])
            for outputs, name in ((40, "q6_k"), (7, "awq"), (33, "q4_0"))
        )
        ordered = _with(ordered, order=harness.shuffled(320).int())
        parts = [plain, ordered, float_weight(harness, 9, 320), _with(rotated, rotated=True)]
        hold_linear(harness, parts, 5, harness.norm(320))

    @over(Axis.INT8, {"alike": "q4_k", "unlike": "q6_k"}, spread=True)
    def test_gate_and_up_keep_their_own_formats(self, harness: Harness, case: str) -> None:
        gate, up = (grouped_weight(harness, 50, 288, FORMATS[name]) for name in ("q4_k", case))
        hold_gated(harness, gate, up, 19, harness.norm(288))

    @over(Axis.INT8, spread=True)
    def test_fp8_layers_may_round_their_inputs(self, harness: Harness) -> None:
        gate, up = (
            _with(grouped_weight(harness, 70, 384, form), fp8_inputs=True)
            for form in (FORMATS["fp8_block"], FP8)
        )
        hold_gated(harness, gate, up, 70, harness.norm(384))

    @over(Axis.INT8, spread=True)
    def test_a_row_that_is_not_finite_shows_and_spoils_no_other(self, harness: Harness) -> None:
        part, op = grouped_weight(harness, 33, 96, FORMATS["q4_0"]), harness.runtime.linear
        x, out = harness.put(harness.normal(4, 96)), harness.empty(4, 33)
        x[1, 70], x[2, 3], x[3] = torch.nan, torch.inf, 0
        harness.run(op.bind(x, op.pack([part]), out), StepShape(4), [out])
        assert not out[1:3].isfinite().any()
        assert_close("out", out[::3], *expect_layers(harness, x[::3], [part], None))

    @over(Axis.INT8, {name: FORMATS[name] for name in ("q4_k", "q6_k", "iq4_xs")}, spread=True)
    def test_embed_reads_a_grouped_head(self, harness: Harness, case: GroupFormat) -> None:
        head, embed = grouped_weight(harness, 70, 300, case), harness.runtime.embed
        assert head.groups
        packed, ids = harness.runtime.linear.pack([head]), [69, 0, 33, 64]
        if not embed.reads(packed):
            pytest.skip("the linear backend does not share tied weights")
        out = harness.empty(4, 300, strided=True)
        harness.run(embed.bind(harness.ints(ids), packed, out), StepShape(4), [out])
        values, sizes = oracle.dequantized(head.values, head.groups)
        assert_close("out", out, values[ids], 2 * harness.eps * sizes[ids] + 1e-7)
        assert not embed.reads(harness.runtime.linear.pack([_with(head, rotated=True)]))

    @over(Axis.INT8, {name: name for name in _EXPERTS}, spread=True)
    def test_experts_read_grouped_layers(self, harness: Harness, case: str) -> None:
        clamp = CLAMP if case.startswith("clamped") else None
        spec = ExpertsSpec(count=3, chosen=2, width=160, inner=40, clamp=clamp)
        router, floats = float_experts(harness, spec)

        def layer(name: str | None, like: Weight, index: int) -> Tensor | Weight:
            if name is None:
                return like.values
            outputs, inputs = like.values.shape
            made = attrs.evolve(grouped_weight(harness, outputs, inputs, FORMATS[name]), bias=None)
            # Each layer has an order of its own, and the first expert's have none.
            order = harness.shuffled(inputs).int() if case == "ordered" and index else None
            return _with(made, order=order, rotated=case == "rotated")

        experts = []
        for index, each in enumerate(floats):
            gate, up, down = map(layer, _EXPERTS[case], each.weights(quantize=False), [index] * 3)
            experts.append(Expert(gate, up, down, each.biases))
        hold_experts(harness, Mixture(spec), router, experts)

    @over(Axis.ONCE, {"w4": W4, "w6": W6, "fp8": FP8})
    def test_quantising_at_load_beats_plain_rounding(
        self, harness: Harness, case: GroupFormat
    ) -> None:
        harness.needs(WeightFormat.FP8 if case.fp8 else WeightFormat.GROUPED)
        values = harness.normal(37, 600, dtype=harness.weights, scale=0.02)
        values[5] = 0
        made = harness.runtime[QUANTIZE].quantize(values, case, rotate=case is W4)
        assert made.groups
        identity = torch.eye(600)
        found = oracle.layer(identity, made, None, EPS32).value.T
        # A float with 3 bits of mantissa, or levels across 2.3 deviations either way.
        allowed = 0.028 if case.fp8 else 4.6 / 2**case.bits / 12**0.5 * 1.02
        assert (found - values).norm() / values.double().norm() < allowed
        assert not found[5].any()
        hold_linear(harness, [made], 3)

    @over(Axis.ONCE)
    def test_groups_that_do_not_fit_their_codes_are_refused(self, harness: Harness) -> None:
        good = grouped_weight(harness, 8, 64, FORMATS["q4_0"])
        for bad in (
            _with(good, scales=torch.ones(8, 1, dtype=torch.float16)),
            _with(good, scales=None),
            _with(good, order=torch.zeros(64, dtype=torch.int32)),
            attrs.evolve(good, values=good.values + 16),
        ):
            with pytest.raises(HexinferError):
                harness.runtime.linear.pack([bad])
