"""The contract of the RMS norm op."""

import torch

from ...ports import RMS_NORM, Norm, StepShape
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles.linear import Expected, added, normed
from .refusals import refuses

# The width, and what `out` is.
_CASES = {"apart": (1, "new"), "in_place": (77, "x"), "into_the_residual": (1100, "residual")}


class RMSNormContract:
    @over(Axis.DTYPES, _CASES)
    def test_rms_norm_matches_float64(self, harness: Harness, case: tuple[int, str]) -> None:
        (width, into), norm = case, harness.norm(case[0])
        tensors = {name: harness.empty(6, width, strided=True) for name in ("x", "residual", "new")}
        x, out = tensors["x"], tensors[into]
        residual = None if into == "x" else tensors["residual"]
        command = harness.runtime[RMS_NORM].bind(x, norm, out, residual=residual)
        for rows in (5, 1, 0):
            given, before = harness.normal(rows, width, scale=2), harness.normal(rows, width)
            x[:rows], tensors["residual"][:rows] = given, before
            harness.run(command, StepShape(rows), [out[:rows]])
            value = normed(given, norm)
            exact = Expected(value, 8 * EPS32 * value.abs())
            expected = added(exact, before * (residual is not None), harness.eps)
            assert_close("out", out[:rows], *expected)

    def test_rms_norm_refuses_tensors_that_do_not_fit(self, harness: Harness) -> None:
        bind, norm = harness.runtime[RMS_NORM].bind, harness.norm(16)
        x, narrow = harness.put(harness.normal(4, 16)), harness.empty(4, 15)
        refuses(
            {
                "a narrow x": lambda: bind(narrow, norm, x),
                "a narrow residual": lambda: bind(x, norm, x, residual=narrow),
                "a short norm": lambda: bind(x, Norm(harness.put(torch.ones(15)), 1e-5), x),
                "more rows than x has": lambda: bind(x, norm, x).run(StepShape(5)),
            }
        )
