"""The contracts of the ops that keep a state."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import attrs
import pytest
import torch
from torch import Tensor

from ...domain.model.recurrent import ConvSpec, ScanSpec
from ...ports import Command, StepShape
from ...ports.ops.recurrent import (
    CAUSAL_CONV,
    DELTA_RULE,
    MAMBA_SCAN,
    ConvWeights,
    Decay,
    ScanInputs,
)
from ..harness.harness import EPS32, Harness, assert_close
from ..harness.states import Run, States
from ..harness.variants import Axis, over
from ..oracles import recurrent as oracle
from .refusals import refuses

_TOKENS = 80
_PADDING = Run(0, 0, -1, {})
# The rows of each step, and its runs.
_STEPS: tuple[tuple[int, list[Run]], ...] = (
    # Prompts: a long one with snapshots on the way, and one shorter than a convolution.
    (75, [Run(3, 70, -1, {0: 5, 40: 1, 69: 0}), _PADDING, Run(0, 2, -1, {1: 2})]),
    # Decoding: in place, two forks of a snapshot, and a new sequence.
    (5, [Run(0, 1, 0, {0: 0}), Run(1, 1, 1, {0: 3}), Run(2, 1, 1, {0: 4}), Run(3, 1, -1, {0: 6})]),
    # Drafts, each with its own target; a source written in mid-run; a run that keeps nothing.
    (11, [Run(0, 3, 2, {0: 2, 1: 7, 2: 1}), Run(3, 6, 0, {2: 0, 4: 6}), Run(9, 2, 5, {})]),
    (0, []),
)
# With whether it has a bias, and gates.
_CONVS = {
    "silu": (ConvSpec(channels=384, taps=4, silu=True), False, False),
    "biased": (ConvSpec(channels=42, taps=2, silu=True), True, False),
    "gated": (ConvSpec(channels=96, taps=3), True, True),
}
_SCANS = {
    "shared_keys": ScanSpec(heads=4, key_heads=2, key_size=32, value_size=80),
    "ragged_and_tiled": ScanSpec(heads=4, key_heads=2, key_size=12, value_size=7, tiled=True),
}


class RecurrentContract:
    @over(Axis.DTYPES, _CONVS, spread=True)
    def test_causal_conv_matches_float64(
        self, harness: Harness, case: tuple[ConvSpec, bool, bool]
    ) -> None:
        _needs(harness, CAUSAL_CONV)
        spec, biased, gated = case
        weights = ConvWeights(
            harness.put(harness.between(-1, 1, spec.taps, spec.channels)),
            harness.put(harness.between(-1, 1, spec.channels)) if biased else None,
        )
        inputs = _columns(harness, [spec.channels] * (3 if gated else 1))
        states, out = States(harness, spec.state, _TOKENS), _columns(harness, [spec.channels])[0]
        gates = (inputs[1], inputs[2]) if gated else None
        bind = partial(harness.runtime[CAUSAL_CONV].bind, inputs[0], spec, gates=gates)
        command = bind(weights, states.batch, out)
        _hold(harness, command, states, inputs, out, partial(oracle.causal_conv, spec, weights))
        few = attrs.evolve(states.batch, places=states.batch.places[1:])
        refuses(
            {
                "too few taps": lambda: bind(ConvWeights(weights.weight[1:]), states.batch, out),
                "too few pieces": lambda: bind(weights, few, out),
                "x as out": lambda: bind(weights, states.batch, inputs[0]),
            }
        )

    @over(Axis.DTYPES, _SCANS, spread=True)
    def test_delta_rule_matches_float64(self, harness: Harness, case: ScanSpec) -> None:
        _needs(harness, DELTA_RULE)
        *inputs, beta = _columns(harness, [*_widths(case), case.heads])
        states, out = States(harness, case.state, _TOKENS), _columns(harness, [case.value_width])[0]
        decay, bind = _decay(harness, case), harness.runtime[DELTA_RULE].bind
        scan = ScanInputs(*inputs)
        command = bind(scan, beta, case, decay, states.batch, out)
        expected = partial(oracle.delta_rule, case, decay)
        _hold(harness, command, states, [*inputs, beta], out, expected)
        refuses({"a narrow beta": lambda: bind(scan, beta[:, 1:], case, decay, states.batch, out)})

    @over(Axis.DTYPES, _SCANS, spread=True)
    def test_mamba_scan_matches_float64(self, harness: Harness, case: ScanSpec) -> None:
        _needs(harness, MAMBA_SCAN)
        inputs = _columns(harness, _widths(case))
        states, out = States(harness, case.state, _TOKENS), _columns(harness, [case.value_width])[0]
        decay = _decay(harness, case, (0.2, 1.5) if case.tiled else (0, math.inf))
        skip = harness.put(harness.between(-2, 2, case.heads))
        bind = partial(harness.runtime[MAMBA_SCAN].bind, ScanInputs(*inputs))
        command = bind(skip, case, decay, states.batch, out)
        _hold(harness, command, states, inputs, out, partial(oracle.mamba_scan, case, decay, skip))
        refuses({"a short skip": lambda: bind(skip[1:], case, decay, states.batch, out)})


def _needs(harness: Harness, op: str) -> None:
    if op not in harness.platform.own_ops:
        pytest.skip(f"the adapter does not declare the {op} op")


def _widths(spec: ScanSpec) -> list[int]:
    return [spec.key_width, spec.key_width, spec.value_width, spec.heads]


def _columns(harness: Harness, widths: list[int]) -> list[Tensor]:
    return list(harness.empty(_TOKENS, sum(widths), strided=True).split(widths, 1))


def _decay(harness: Harness, spec: ScanSpec, limits: tuple[float, float] = (0, math.inf)) -> Decay:
    """From a head that forgets almost nothing to one that forgets all at once."""
    rate, bias = -torch.logspace(-2, 1.5, spec.heads), harness.between(-1, 1, spec.heads)
    return Decay(harness.put(rate), harness.put(bias), limits)


def _hold(
    harness: Harness,
    command: Command,
    states: States,
    inputs: Sequence[Tensor],
    out: Tensor,
    expect: Callable[..., tuple[Tensor, Tensor]],
) -> None:
    def close(name: str, found: Tensor, value: Tensor) -> None:
        # A chunked kernel may multiply in the activations' dtype.
        assert_close(name, found, value, (2 * harness.eps + 128 * EPS32) * value.abs().max())

    for tokens, runs in _STEPS:
        live = [(run, slice(run.start, run.start + run.length)) for run in runs if run.length]
        expected, writes = [], []
        for tensor in inputs:
            tensor.fill_(torch.nan)
        for run, rows in live:
            given = [harness.normal(run.length, each.shape[1]) for each in inputs]
            for tensor, values in zip(inputs, given, strict=True):
                tensor[rows] = values
            expected.append(expect(states.read(run.source), *(each.double() for each in given)))
            writes += [out[rows], *(p for s in run.targets.values() for p in states.pieces(s))]
        harness.run(command, states.schedule(runs, tokens), writes)
        for (run, rows), (results, after) in zip(live, expected, strict=True):
            close("out", out[rows], results)
            for row, slot in run.targets.items():
                close(f"The state after row {row} of {run}", states.read(slot), after[row])
    refuses({"more rows than out has": lambda: command.run(StepShape(_TOKENS + 1, 1))})
