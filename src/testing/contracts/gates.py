"""The contracts of the gated norm and the sigmoid product."""

from collections.abc import Callable, Sequence

from torch import Tensor

from ...ports import Command, StepShape
from ...ports.ops.gates import GATED_NORM, SIGMOID_PRODUCT
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.variants import Axis, over
from .refusals import refuses

_ROWS = 4
# The width, the size of a run, and whether the gate comes first.
_NORMS = {"heads": (384, 128, False), "groups": (1050, 525, True)}


class GatesContract:
    @over(Axis.DTYPES, _NORMS, spread=True)
    def test_gated_norm_matches_float64(
        self, harness: Harness, case: tuple[int, int, bool]
    ) -> None:
        (width, size, first), norm = case, harness.norm(case[0])
        x, gate = (harness.empty(_ROWS, width, strided=True) for _ in range(2))

        def expect(x: Tensor, gate: Tensor) -> Tensor:
            active: Tensor = gate / (1 + (-gate).exp())
            runs = (x * active if first else x).unflatten(1, (-1, size))
            roots: Tensor = (runs.square().mean(2) + norm.eps).sqrt().repeat_interleave(size, 1)
            return x * active / roots * norm.weight.cpu()

        bind, out = harness.runtime[GATED_NORM].bind, gate if first else x
        _hold(harness, bind(x, gate, norm, size, out, gate_first=first), (x, gate), out, expect)
        refuses({"a part of a run": lambda: bind(x, gate, norm, size - 1, out, gate_first=first)})

    @over(Axis.DTYPES)
    def test_sigmoid_product_matches_float64(self, harness: Harness) -> None:
        gate, x = (harness.empty(_ROWS, 301, strided=True) for _ in range(2))
        bind = harness.runtime[SIGMOID_PRODUCT].bind
        _hold(harness, bind(gate, x, x), (gate, x), x, lambda g, x: x / (1 + (-g).exp()))
        refuses({"a narrow gate": lambda: bind(gate[:, 1:], x, x)})


def _hold(
    harness: Harness,
    command: Command,
    inputs: Sequence[Tensor],
    out: Tensor,
    expect: Callable[..., Tensor],
) -> None:
    for rows in (_ROWS - 1, 0):
        given = [harness.normal(rows, each.shape[1], scale=3) for each in inputs]
        for tensor, values in zip(inputs, given, strict=True):
            tensor[:rows] = values
        harness.run(command, StepShape(rows), [out[:rows]])
        value = expect(*(each.double() for each in given))
        assert_close(
            "out", out[:rows], value, harness.eps * value.abs() + 16 * EPS32 * (value.abs() + 1)
        )
    refuses({"more rows than x has": lambda: command.run(StepShape(_ROWS + 1))})
