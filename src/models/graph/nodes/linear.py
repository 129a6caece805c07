"""Linear layers, plain and gated, and the output head."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ....domain.model.spec import LinearSpec
from ....ports import (
    Command,
    GatedLinearOp,
    Norm,
)
from ....ports.ops.linear import GEGLU, LINEAR
from ....ports.ops.lora import LORA
from ....ports.ops.name import OpName
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node
from .rows import RMSNorm


@attrs.define(kw_only=True, eq=False)
class Matmul(Node):
    """What can norm its input on the way in."""

    norm: RMSNorm | None = None

    def input_norm(self, weights: WeightLoader) -> Norm | None:
        return self.norm.norm(weights) if self.norm else None


@attrs.define(kw_only=True, eq=False)
class Linear(Matmul):
    takes_residual = True

    spec: LinearSpec
    siblings: list[Linear] = attrs.Factory(list)
    """The other layers of its input, which its matmul computes too."""
    value: LinearSpec | None = None
    """The one of them all that makes attention's values, if any does."""

    @property
    def writes(self) -> Sequence[Linear]:
        return (self, *self.siblings)

    @property
    def ops(self) -> Sequence[str]:
        return (LINEAR,)

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return [each.spec for each in self.writes]

    def load(self, weights: WeightLoader) -> Bind:
        norm = self.input_norm(weights)
        if self.value:
            norm = weights.balance_attention(self.linears, self.value, norm)
        weight, lora = weights.linear(*self.linears), weights.lora(self.linears)

        def bind(binding: Binding) -> list[Command]:
            x, residual = binding[self.inputs[0]], binding.residual_of(self)
            out = binding.buffer_of(self) if self.siblings else binding[self]
            runtime, slots = binding.step.runtime, binding.step.lora_slots
            commands = [runtime.linear.bind(x, weight, out, norm=norm, residual=residual)]
            if lora:
                assert slots is not None
                commands.append(runtime[LORA].bind(x, lora, slots, out, norm=norm))
            return commands

        return bind


@attrs.define(kw_only=True, eq=False)
class GatedLinear(Matmul):
    op: OpName[GatedLinearOp]
    gate: LinearSpec
    up: LinearSpec
    down: Linear | None = None
    """The layer that alone reads it."""

    @property
    def ops(self) -> Sequence[str]:
        return (self.op,)

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return (self.gate, self.up)

    def load(self, weights: WeightLoader) -> Bind:
        norm = self.input_norm(weights)
        if self.down:
            norm = weights.balance_mlp((self.gate, self.up, self.down.spec), norm)
        if weights.loras:
            return self._load_adapted(weights, norm)
        weight = weights.gated_linear(self.op, self.gate, self.up)

        def bind(binding: Binding) -> list[Command]:
            op = binding.step.runtime[self.op]
            return [op.bind(binding[self.inputs[0]], weight, binding[self], norm=norm)]

        return bind

    def _load_adapted(self, weights: WeightLoader, norm: Norm | None) -> Bind:
        """An adapter's terms come before the activation, so the LoRA op does the gating."""
        weight, lora = weights.linear(*self.linears), weights.lora(self.linears)

        def bind(binding: Binding) -> list[Command]:
            step, x, out = binding.step, binding[self.inputs[0]], binding[self]
            runtime, slots, shape = step.runtime, step.lora_slots, (len(out), 2 * out.shape[1])
            assert lora and slots is not None
            both = binding.shared(
                ("gate and up", shape),
                lambda: runtime.device.zeros(shape, step.plan.activation_dtype),
            )
            gelu = self.op == GEGLU
            return [
                runtime.linear.bind(x, weight, both, norm=norm),
                runtime[LORA].bind_gated(x, lora, slots, both, out, norm=norm, gelu=gelu),
            ]

        return bind


@attrs.define(kw_only=True, eq=False)
class Head(Matmul):
    """It runs only on the rows that are sampled, and writes the step's logits."""

    spec: LinearSpec

    def load(self, weights: WeightLoader) -> Bind:
        norm, weight = self.input_norm(weights), weights.head()

        def bind(binding: Binding) -> list[Command]:
            step, x = binding.step, binding[self.inputs[0]]
            return [
                step.runtime.linear.bind(x, weight, step.logits, norm=norm, rows=step.sample_rows)
            ]

        return bind
