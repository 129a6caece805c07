"""The contract of the gated linear op with GELU."""

import attrs

from ...domain import WeightFormat
from ...ports import GEGLU
from ..harness.harness import Harness
from ..harness.variants import Axis, over
from .linear import Sizes, float_weight, hold_gated

# The sizes, and whether the gate and up are int8.
_CASES = {
    "one_row": (Sizes(1, 48, 33), False, False),
    "floats": (Sizes(70, 96, 130), False, False),
    "int8": (Sizes(17, 64, 47), True, True),
    "mixed": (Sizes(3, 32, 19), True, False),
}


class GegluContract:
    @over(Axis.LINEAR, _CASES, spread=True)
    def test_geglu_matches_float64(self, harness: Harness, case: tuple[Sizes, bool, bool]) -> None:
        (rows, inputs, outputs), *int8 = case
        if any(int8):
            harness.needs(WeightFormat.W8A8)
        gate, up = (
            attrs.evolve(float_weight(harness, outputs, inputs, bias=True), quantize=each)
            for each in int8
        )
        hold_gated(harness, gate, up, rows, harness.norm(inputs), GEGLU)
