"""The contract of the experts op."""

from typing import NamedTuple

import attrs
import pytest
import torch

from ...domain import ClampedGate, ExpertsSpec, HexinferError, WeightFormat
from ...ports import (
    Expert,
    ExpertsOp,
    InputQuantization,
    Norm,
    OpName,
    PackedWeight,
    Router,
    StepShape,
    Weight,
)
from ..harness.harness import Harness, assert_close
from ..harness.variants import Axis, over
from ..oracles import experts as oracle
from ..oracles.linear import normed
from .linear import int8_weight


class Mixture(NamedTuple):
    spec: ExpertsSpec
    rows: int = 5
    quantize: bool = False


# Low enough that a good share of gate and up is cut off.
CLAMP = ClampedGate(limit=0.8, alpha=1.702)
_PLAIN = ExpertsSpec(count=5, chosen=2, width=33, inner=19)
_GROUPED = ExpertsSpec(count=15, chosen=3, width=32, inner=16, groups=5, chosen_groups=2, scale=3.0)
_BIASED = attrs.evolve(_GROUPED, sigmoid=True, group_leaders=2, normalized=True)
_CLAMPED = ExpertsSpec(count=8, chosen=2, width=40, inner=19, normalized=True, clamp=CLAMP)
_MIXTURES = {
    "softmax": Mixture(_PLAIN),
    "best_of_group": Mixture(_GROUPED),
    "sigmoid_biased": Mixture(_BIASED),
    "some_held": Mixture(attrs.evolve(_BIASED, before=4, after=5)),
    "crowded": Mixture(ExpertsSpec(count=1, chosen=1, width=48, inner=80), rows=66),
    "int8": Mixture(ExpertsSpec(count=2, chosen=2, width=24, inner=12), rows=3, quantize=True),
    "clamped": Mixture(_CLAMPED, rows=3),
    "gelu": Mixture(attrs.evolve(_CLAMPED, clamp=None, gelu=True), rows=3),
    "relu2": Mixture(attrs.evolve(_BIASED, inner=19, relu2=True), rows=3),
}


def float_experts(harness: Harness, spec: ExpertsSpec) -> tuple[Router, list[Expert]]:
    if spec.op not in harness.platform.own_ops:
        pytest.skip(f"the adapter does not declare the {spec.op} op")

    def layer(outputs: int, inputs: int, dtype: torch.dtype = harness.weights) -> torch.Tensor:
        return harness.normal(outputs, inputs, dtype=dtype, scale=inputs**-0.5)

    wide, narrow = (spec.inner, spec.width), (spec.width, spec.inner)
    bias = harness.between(-0.9, -0.5, spec.count) if spec.sigmoid else None
    experts = [Expert(layer(*wide), layer(*wide), layer(*narrow)) for _ in range(spec.count)]
    router = Router(layer(spec.count, spec.width, torch.float32), bias)
    if spec.scaled_router:
        gains, scales = (harness.between(0.5, 2, size) for size in (spec.width, spec.count))
        return attrs.evolve(router, gains=gains, scales=scales), experts
    if spec.relu2:
        return router, [attrs.evolve(expert, gate=None) for expert in experts]
    if not spec.biased:
        return router, experts
    sizes = (spec.inner, spec.inner, spec.width)
    return attrs.evolve(router, logit_bias=harness.between(-1, 1, spec.count)), [
        attrs.evolve(expert, biases=tuple(harness.between(-1, 1, size) for size in sizes))
        for expert in experts
    ]


def hold_experts(
    harness: Harness, case: Mixture, router: Router, experts: list[Expert]
) -> PackedWeight:
    """Binds once, then runs a full step, a single token and an empty step."""
    spec, op = case.spec, harness.runtime[OpName[ExpertsOp](case.spec.op)]
    weight = op.pack(spec, router, (experts[each] for each in spec.held), quantize=case.quantize)
    x, norm = harness.empty(case.rows + 1, spec.width, strided=True), harness.norm(spec.width)
    command = op.bind(x, weight, x, norm=norm)
    routing = norm if router.gains is None else Norm(router.gains, norm.eps)
    for rows in (case.rows, 1):
        drawn = harness.normal(rows + 8, spec.width)
        routes = [oracle.routed(row, router, spec) for row in normed(drawn, routing)]
        given = drawn[[route is not None for route in routes]][:rows]
        x[:rows] = given
        harness.run(command, StepShape(rows), [x[:rows]])
        clear = [{e: route[e] for e in route if e in spec.held} for route in routes if route][:rows]
        expected = oracle.added(
            given,
            given,
            clear,
            experts,
            norm,
            quantize=case.quantize,
            eps=harness.eps,
            clamp=spec.clamp,
            gelu=spec.gelu,
        )
        assert_close("out", x[:rows], *expected)
    harness.run(command, StepShape(0))
    return weight


class ExpertsContract:
    @over(Axis.LINEAR, _MIXTURES, spread=True)
    def test_experts_are_routed_weighed_and_added(self, harness: Harness, case: Mixture) -> None:
        if case.quantize:
            harness.needs(WeightFormat.W8A8)
        spec, op = case.spec, harness.runtime.experts
        router, experts = float_experts(harness, spec)
        weight = hold_experts(harness, case, router, experts)
        if case.quantize:
            assert weight.nbytes < op.pack(spec, router, experts).nbytes, "They are not int8."

    @over(Axis.LINEAR, {"stored": _MIXTURES["int8"].spec}, spread=True)
    def test_experts_take_int8_weights(self, harness: Harness, case: ExpertsSpec) -> None:
        def layer(outputs: int, inputs: int) -> Weight:
            return attrs.evolve(
                int8_weight(harness, outputs, inputs, InputQuantization()), bias=None
            )

        router, _ = float_experts(harness, case)
        wide = (case.inner, case.width)
        experts = [
            Expert(layer(*wide), layer(*wide), layer(*wide[::-1])) for _ in range(case.count)
        ]
        hold_experts(harness, Mixture(case, rows=3), router, experts)

    @over(Axis.LINEAR, {"softmax": _GROUPED, "sigmoid": _BIASED}, spread=True)
    def test_experts_keep_a_bad_row_or_an_idle_expert_to_itself(
        self, harness: Harness, case: ExpertsSpec
    ) -> None:
        router, experts = float_experts(harness, case)
        given, before = harness.normal(3, case.width), harness.normal(3, case.width)
        route = oracle.routed(given[1].double(), router, case)
        assert route
        for idle in set(range(case.count)) - set(route):
            experts[idle].weights(quantize=False)[2].values.fill_(torch.nan)
        given[0], given[2, 3] = torch.nan, torch.inf
        op, out = harness.runtime.experts, harness.put(before)
        command = op.bind(harness.put(given), op.pack(case, router, experts), out)
        harness.run(command, StepShape(3), [out])
        expected = oracle.added(
            given[1:2], before[1:2], [route], experts, None, quantize=False, eps=harness.eps
        )
        assert_close("out", out[1:2], *expected)

    def test_experts_refuse_what_does_not_fit(self, harness: Harness) -> None:
        op, (router, experts) = harness.runtime.experts, float_experts(harness, _PLAIN)
        weight, x = op.pack(_PLAIN, router, experts), harness.put(harness.normal(4, _PLAIN.width))
        turned = attrs.evolve(experts[0], down=experts[0].up)
        linear = harness.runtime.linear.pack(experts[0].weights(quantize=False)[:1])
        for attempt in (
            lambda: op.pack(_PLAIN, router, experts[1:]),
            lambda: op.pack(_PLAIN, router, experts * 2),
            lambda: op.pack(_PLAIN, router, [*experts[1:], turned]),
            lambda: op.pack(_PLAIN, Router(router.weight[1:]), experts),
            lambda: op.bind(x[:, 1:], weight, x),
            lambda: op.bind(x, weight, x[:, 1:]),
            lambda: op.bind(x, linear, x),
            lambda: op.bind(x, weight, x).run(StepShape(5)),
        ):
            with pytest.raises(HexinferError):
                attempt()
