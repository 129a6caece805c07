"""The contract of the GELU product op."""

import torch

from ...ports import GELU_PRODUCT, StepShape
from ..harness.harness import Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles.linear import Expected, gated
from .refusals import refuses

# The width, and what `out` is.
_CASES = {"apart": (1, "new"), "over_the_gate": (77, "gate"), "over_x": (300, "x")}


class GeluProductContract:
    @over(Axis.DTYPES, _CASES, spread=True)
    def test_gelu_product_matches_float64(self, harness: Harness, case: tuple[int, str]) -> None:
        width, into = case
        tensors = {name: harness.empty(4, width, strided=True) for name in ("gate", "x", "new")}
        gate, x, out = tensors["gate"], tensors["x"], tensors[into]
        bind = harness.runtime[GELU_PRODUCT].bind
        command = bind(gate, x, out)
        for rows in (3, 0):
            given = harness.normal(rows, width, scale=3), harness.normal(rows, width)
            gate[:rows], x[:rows] = given
            harness.run(command, StepShape(rows), [out[:rows]])
            g, y = (Expected(each.double(), torch.zeros(rows, width)) for each in given)
            assert_close("out", out[:rows], *gated(g, y, harness.eps, gelu=True))
        refuses(
            {
                "a wide gate": lambda: bind(harness.empty(4, width + 1), x, out),
                "more rows than x has": lambda: command.run(StepShape(5)),
            }
        )
