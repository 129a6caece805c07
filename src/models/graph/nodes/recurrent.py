"""The ops that carry a state from token to token, and the gates that go with them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from ....domain.model.recurrent import ConvSpec, ScanSpec
from ....domain.model.state import StateSpec
from ....ports import Command, Norm
from ....ports.ops.gates import GATED_NORM, SIGMOID_PRODUCT
from ....ports.ops.recurrent import (
    CAUSAL_CONV,
    DELTA_RULE,
    MAMBA_SCAN,
    ConvWeights,
    Decay,
    ScanInputs,
)
from ....ports.ops.state import StateBatch
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node

if TYPE_CHECKING:
    from torch import Tensor


@attrs.define(kw_only=True, eq=False)
class Recurrent(Node):
    """Ranks take equal shares of all that it reads, writes and keeps."""

    name: str
    index: int = 0
    """Among the model's states."""

    def batch(self, binding: Binding) -> StateBatch:
        return binding.step.states[self.index - binding.step.plan.stage.start.states]

    @property
    def state(self) -> StateSpec:
        raise NotImplementedError

    @property
    def shares(self) -> int:
        """The most ranks that it can be split among."""
        raise NotImplementedError


@attrs.define(kw_only=True, eq=False)
class CausalConv(Recurrent):
    """It convolves several inputs that lie side by side, and has a result for each."""

    spec: ConvSpec
    bias: bool
    others: Sequence[Node] = ()
    """The results after its own. Any inputs beyond one for each result are the two gates."""

    @property
    def writes(self) -> Sequence[Node]:
        return (self, *self.others)

    @property
    def convolved(self) -> Sequence[Node]:
        return self.inputs[: len(self.writes)]

    @property
    def ops(self) -> Sequence[str]:
        return (CAUSAL_CONV,)

    @property
    def sections(self) -> tuple[int, ...]:
        """The widths of which each rank has a run."""
        tiles = [each.split.tiles if each.split else 1 for each in self.writes]
        return tuple(
            each.width // count
            for each, count in zip(self.writes, tiles, strict=True)
            for _ in range(count)
        )

    @property
    def state(self) -> StateSpec:
        return attrs.evolve(self.spec.state, sections=self.sections)

    @property
    def shares(self) -> int:
        return math.gcd(self.state.pieces, *self.sections)

    @property
    def float32_parameters(self) -> int:
        return self.spec.channels * (self.spec.taps + self.bias)

    def load(self, weights: WeightLoader) -> Bind:
        channels, read = self.spec.channels, weights.tensors.read
        widths = self.sections
        kernels = read(f"{self.name}.weight", (channels, 1, self.spec.taps))[:, 0].T
        own = ConvWeights(
            weights.share(kernels, widths),
            weights.share(read(f"{self.name}.bias", (channels,)), widths) if self.bias else None,
        )
        spec = attrs.evolve(self.spec, channels=channels // weights.plan.ranks)

        def bind(binding: Binding) -> list[Command]:
            x, out = binding.joined(self.convolved), binding.buffer_of(self)
            gates = [binding[each] for each in self.inputs[len(self.writes) :]]
            op, batch = binding.step.runtime[CAUSAL_CONV], self.batch(binding)
            return [
                op.bind(x, spec, own, batch, out, gates=(gates[0], gates[1]) if gates else None)
            ]

        return bind


@attrs.define(kw_only=True, eq=False)
class Scan(Recurrent):
    """Its first inputs are q, k, v and dt."""

    spec: ScanSpec
    limits: tuple[float, float] = (0.0, math.inf)

    @property
    def tiles(self) -> int:
        return self.spec.heads // self.spec.key_heads if self.spec.tiled else 1

    @property
    def state(self) -> StateSpec:
        return attrs.evolve(self.spec.state, sections=(1,) * self.tiles)

    @property
    def shares(self) -> int:
        return self.spec.key_heads

    @property
    def float32_parameters(self) -> int:
        return 2 * self.spec.heads

    def own_spec(self, ranks: int) -> ScanSpec:
        heads, key_heads = self.spec.heads // ranks, self.spec.key_heads // ranks
        return attrs.evolve(self.spec, heads=heads, key_heads=key_heads)

    def decay(self, weights: WeightLoader) -> Decay:
        # In float64, so that the last bit is the same with any processor's exp.
        rate = -self.by_head(weights, "A_log").double().exp()
        bias = self.by_head(weights, "dt_bias")
        return Decay(self.own_heads(weights, rate), self.own_heads(weights, bias), self.limits)

    def own_heads(self, weights: WeightLoader, values: Tensor) -> Tensor:
        return weights.share(values, [self.spec.heads // self.tiles] * self.tiles)

    def by_head(self, weights: WeightLoader, name: str) -> Tensor:
        return weights.tensors.read(f"{self.name}.{name}", (self.spec.heads,))


@attrs.define(kw_only=True, eq=False)
class DeltaRule(Scan):
    """Its last input is beta."""

    @property
    def ops(self) -> Sequence[str]:
        return (DELTA_RULE,)

    def load(self, weights: WeightLoader) -> Bind:
        spec, decay = self.own_spec(weights.plan.ranks), self.decay(weights)

        def bind(binding: Binding) -> list[Command]:
            *inputs, beta = (binding[each] for each in self.inputs)
            op, batch = binding.step.runtime[DELTA_RULE], self.batch(binding)
            return [op.bind(ScanInputs(*inputs), beta, spec, decay, batch, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class MambaScan(Scan):
    @property
    def ops(self) -> Sequence[str]:
        return (MAMBA_SCAN,)

    @property
    def float32_parameters(self) -> int:
        return 3 * self.spec.heads

    def load(self, weights: WeightLoader) -> Bind:
        spec, decay = self.own_spec(weights.plan.ranks), self.decay(weights)
        skip = self.own_heads(weights, self.by_head(weights, "D"))

        def bind(binding: Binding) -> list[Command]:
            inputs = ScanInputs(*(binding[each] for each in self.inputs))
            op, batch = binding.step.runtime[MAMBA_SCAN], self.batch(binding)
            return [op.bind(inputs, skip, spec, decay, batch, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class Gated(Node):
    """Its inputs are a value and its gate. Among ranks, the gate is split as the value is."""

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.inputs[:1]


@attrs.define(kw_only=True, eq=False)
class GatedNorm(Gated):
    name: str
    size: int
    eps: float
    gate_first: bool
    """Mamba-2's form, which has a weight for each column. Otherwise all runs share theirs."""

    @property
    def ops(self) -> Sequence[str]:
        return (GATED_NORM,)

    @property
    def float32_parameters(self) -> int:
        return self.width

    def load(self, weights: WeightLoader) -> Bind:
        size = self.width if self.gate_first else self.size
        stored = weights.tensors.read(f"{self.name}.weight", (size,))
        norm = Norm(weights.share(stored.repeat(self.width // size)), self.eps)

        def bind(binding: Binding) -> list[Command]:
            (x, gate), op = (
                (binding[each] for each in self.inputs),
                binding.step.runtime[GATED_NORM],
            )
            return [op.bind(x, gate, norm, self.size, binding[self], gate_first=self.gate_first)]

        return bind


@attrs.define(kw_only=True, eq=False)
class SigmoidProduct(Gated):
    @property
    def ops(self) -> Sequence[str]:
        return (SIGMOID_PRODUCT,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            x, gate = (binding[each] for each in self.inputs)
            return [binding.step.runtime[SIGMOID_PRODUCT].bind(gate, x, binding[self])]

        return bind
