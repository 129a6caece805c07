"""The contract of the LoRA op."""

from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ...domain.model.lora import PANEL, panels_of
from ...ports import Norm, StepShape
from ...ports.ops.lora import LORA, LoraWeights
from ..harness.harness import EPS32, Harness, assert_close, bits
from ..harness.variants import Axis, over
from ..oracles.linear import Expected, added, gated, normed
from .refusals import refuses


class _Case(NamedTuple):
    inputs: int
    outputs: tuple[int, ...]
    ranks: list[list[int]]
    """Of each slot, in each layer."""
    slots: list[int]
    norm: bool = True
    gate: str | None = None


_CASES = {
    "qkv": _Case(77, (70, 33, 1), [[5, 0, 19], [19, 1, 16]], [1, -1, 0, 0, 1]),
    "wide": _Case(2100, (40,), [[8]], [0, -1], norm=False),
    "prompts": _Case(48, (130,), [[3], [0], [16]], [2] * 27 + [-1] * 3 + [1] + [0] * 6),
    "silu": _Case(64, (45, 45), [[4, 0], [17, 6]], [0, -1, 1, 1], gate="silu"),
    "gelu": _Case(20, (160, 160), [[0, 2]], [-1] * 17 + [0], norm=False, gate="gelu"),
}


class LoraContract:
    @over(Axis.DTYPES, _CASES, spread=True)
    def test_lora_matches_float64(self, harness: Harness, case: _Case) -> None:
        weights, layers = _weights(harness, case)
        count, width = len(case.slots), sum(case.outputs)
        norm = harness.norm(case.inputs) if case.norm else None
        x = harness.put(harness.normal(count + 1, case.inputs), strided=True)
        out = base = harness.empty(count + 1, width, strided=True)
        slots, op = harness.ints([*case.slots, 0]), harness.runtime[LORA]
        if case.gate:
            out = harness.empty(count + 1, width // 2, strided=True)
            gelu = case.gate == "gelu"
            command = op.bind_gated(x, weights, slots, base, out, norm=norm, gelu=gelu)
        else:
            command = op.bind(x, weights, slots, out, norm=norm)
        for rows in (count, 1, 0):
            given = harness.normal(rows, width)
            base[:rows] = given
            harness.run(command, StepShape(rows), [out[:rows]])
            for row, slot in enumerate(case.slots[:rows]):
                terms = [_term(x[row], *layer, norm, harness.eps) for layer in layers[slot]]
                halves = given[row].split(list(case.outputs))
                sums = [added(*each, harness.eps) for each in zip(terms, halves, strict=True)]
                if case.gate:
                    sums = [gated(sums[0], sums[1], harness.eps, gelu=gelu)]
                elif slot < 0:
                    assert bits(out[row]).cpu().equal(bits(given[row])), "A base row has changed."
                assert_close(f"out[{row}]", out[row], *map(torch.cat, zip(*sums, strict=True)))

    @over(Axis.ONCE)
    def test_lora_refuses_what_does_not_fit(self, harness: Harness) -> None:
        weights, _ = _weights(harness, _CASES["qkv"])
        x, out, slots = harness.empty(2, 77), harness.empty(2, 104), harness.ints([0, 0])
        op, others = harness.runtime[LORA], attrs.evolve(weights, outputs=(64, 32, 8))
        refuses(
            {
                "a wide x": lambda: op.bind(harness.empty(2, 78), weights, slots, out),
                "a narrow out": lambda: op.bind(x, weights, slots, harness.empty(2, 103)),
                "other panels": lambda: op.bind(x, others, slots, out),
                "three layers in a gate": lambda: op.bind_gated(
                    x, weights, slots, out, harness.empty(2, 70)
                ),
                "too few slots": lambda: op.bind(x, weights, slots[:1], out).run(StepShape(2)),
            }
        )


def _weights(
    harness: Harness, case: _Case
) -> tuple[LoraWeights, list[list[tuple[Tensor, Tensor]]]]:
    """With each slot's A and B on the host, and last those of no slot. Past a rank lies poison."""
    most, panels = max(map(max, case.ranks)), [panels_of(outputs) for outputs in case.outputs]
    count, dtype = len(case.ranks), harness.weights
    weights = LoraWeights(
        outputs=case.outputs,
        a=harness.empty(count, len(panels), most, case.inputs, dtype=dtype),
        b=harness.empty(count, sum(panels), most, PANEL, dtype=dtype),
        ranks=harness.put(torch.tensor(case.ranks, dtype=torch.int32)),
    )
    layers: list[list[tuple[Tensor, Tensor]]] = []
    for slot, ranks in enumerate([*case.ranks, [0] * len(panels)]):
        layers.append([])
        for layer, rank in enumerate(ranks):
            a = harness.normal(rank, case.inputs, dtype=dtype, scale=case.inputs**-0.5)
            b = harness.normal(panels[layer], rank, PANEL, dtype=dtype, scale=0.5)
            if rank:
                weights.a[slot, layer, :rank] = a
                weights.b[slot].split(panels)[layer][:, :rank] = b
            layers[-1].append((a, b.transpose(1, 2).flatten(0, 1)[: case.outputs[layer]]))
    return weights, layers


def _term(x: Tensor, a: Tensor, b: Tensor, norm: Norm | None, eps: float) -> Expected:
    """Each matmul may round what it multiplies to the activations' dtype."""
    x, a, b = normed(x, norm), a.double(), b.double()
    shrunk = a @ x
    slack = 2 * eps * (a**2 @ x**2).sqrt() + 8 * EPS32 * (a.abs() @ x.abs()) + eps * shrunk.abs()
    return Expected(b @ shrunk, b.abs() @ (slack + 8 * EPS32 * shrunk.abs()))
