"""A routed mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ....domain.model.spec import LinearSpec
from ....ports import (
    SCALE,
    Command,
    Scaling,
)
from ...loading.stored_experts import StoredExperts
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node
from .linear import Matmul


@attrs.define(kw_only=True, eq=False)
class Experts(Matmul):
    takes_residual = True

    stored: StoredExperts

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return (self.residual,) if self.residual else ()

    @property
    def ops(self) -> Sequence[str]:
        return (self.stored.op,)

    @property
    def linears(self) -> Sequence[LinearSpec]:
        experts = range(self.stored.spec.count)
        return [layer for expert in experts for layer in self.stored.layers(expert)]

    @property
    def float32_parameters(self) -> int:
        spec = self.stored.spec
        each = self.width + self.stored.has_bias + spec.biased + spec.scaled_router
        return spec.count * each + self.width * spec.scaled_router

    def load(self, weights: WeightLoader) -> Bind:
        norm, weight = self.input_norm(weights), weights.experts(self.stored)

        def bind(binding: Binding) -> list[Command]:
            runtime, x, out = binding.step.runtime, binding[self.inputs[0]], binding[self]
            add, residual = (
                runtime[self.stored.op].bind(x, weight, out, norm=norm),
                binding.residual_of(self),
            )
            if residual is out:
                return [add]
            # The op adds to what `out` holds.
            start, factor = (x, 0) if residual is None else (residual, 1)
            return [runtime[SCALE].bind(start, Scaling(factor=factor), out), add]

        return bind
