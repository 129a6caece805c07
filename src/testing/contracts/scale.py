"""The contract of the scale op."""

import torch

from ...ports import SCALE, Scaling, StepShape
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles.linear import Expected, added
from .refusals import refuses


class ScaleContract:
    @over(Axis.DTYPES, {"width1": 1, "width1100": 1100})
    def test_scale_multiplies_by_each_position_and_adds_a_residual(
        self, harness: Harness, case: int
    ) -> None:
        factors, positions = harness.between(1, 2, 9), harness.ints([8, 0, 3, 3, 5, 1])
        scaling = Scaling(factor=0.3, by_position=(harness.put(factors), positions))
        x, out = (harness.empty(6, case, strided=True) for _ in range(2))
        command = harness.runtime[SCALE].bind(x, scaling, out, residual=out)
        for rows in (5, 1, 0):
            given, before = harness.normal(rows, case), harness.normal(rows, case)
            x[:rows], out[:rows] = given, before
            harness.run(command, StepShape(rows), [out[:rows]])
            value = given.double() * 0.3 * factors[positions[:rows].cpu(), None]
            expected = added(Expected(value, 4 * EPS32 * value.abs()), before, harness.eps)
            assert_close("out", out[:rows], *expected)

    def test_scale_soft_caps_the_sampled_rows_of_logits_in_place(self, harness: Harness) -> None:
        given = harness.normal(3, 17_000, dtype=torch.float32) * torch.logspace(-4, 4, 17_000)
        given[0, 0] = torch.nan
        logits, scaling = harness.put(given), Scaling(factor=0.5, softcap=30.0)
        command = harness.runtime[SCALE].bind(logits, scaling, logits, logits=True)
        harness.run(command, StepShape(9, 1, 2), [logits[:2]])
        expected = (given[:2, 1:].double() / 60).tanh() * 30
        assert_close("logits", logits[:2, 1:], expected, 32 * EPS32 * expected.abs())
        assert logits[0, 0].isnan(), "A NaN must not pass for a logit."

    def test_scale_refuses_what_does_not_fit(self, harness: Harness) -> None:
        bind, plain = harness.runtime[SCALE].bind, Scaling()
        x, narrow = harness.put(harness.normal(4, 16)), harness.empty(4, 15)
        few = Scaling(by_position=(harness.put(torch.ones(2)), harness.ints([0, 0, 2])))
        attempts = {
            "a narrow x": lambda: bind(narrow, plain, x),
            "a narrow residual": lambda: bind(x, plain, x, residual=narrow),
            "a cap of 0": lambda: bind(x, Scaling(softcap=0.0), x),
            "more rows than x has": lambda: bind(x, plain, x).run(StepShape(5)),
            "more rows than positions": lambda: bind(x, few, x).run(StepShape(4)),
        }
        if harness.platform.host_memory:
            attempts["a position with no factor"] = lambda: bind(x, few, x).run(StepShape(3))
        refuses(attempts)
