"""The ops that keep a row's width, and can work in place."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ....ports import (
    ACTIVATE,
    GELU_PRODUCT,
    LAYER_NORM,
    RMS_NORM,
    SCALE,
    Activation,
    Command,
    Norm,
    Scaling,
)
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node


@attrs.define(kw_only=True, eq=False)
class RowOp(Node):
    takes_residual = True

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.reads[::-1]


@attrs.define(kw_only=True, eq=False)
class RMSNorm(RowOp):
    name: str
    size: int
    """Of each run of a row that is normed: all of it, or one head."""
    eps: float
    offset: float
    """It is added to the stored weights."""
    head_order: tuple[int, ...] = ()

    @property
    def ops(self) -> Sequence[str]:
        return (RMS_NORM,)

    @property
    def float32_parameters(self) -> int:
        return self.size

    def norm(self, weights: WeightLoader) -> Norm:
        return weights.norm(self.name, self.size, self.eps, self.offset, self.head_order)

    def load(self, weights: WeightLoader) -> Bind:
        norm = weights.spread(self.norm(weights), self.split)

        def bind(binding: Binding) -> list[Command]:
            x, residual = binding[self.inputs[0]], binding.residual_of(self)
            return [binding.step.runtime[RMS_NORM].bind(x, norm, binding[self], residual=residual)]

        return bind


@attrs.define(kw_only=True, eq=False)
class Scale(RowOp):
    """With a factor of 1 and no cap, it only adds its residual."""

    factor: float = 1.0
    softcap: float | None = None
    learnt: str | None = None
    """The name of a tensor that holds one more factor."""

    @property
    def only_adds(self) -> bool:
        return self.factor == 1 and self.softcap is None and self.learnt is None

    @property
    def ops(self) -> Sequence[str]:
        return (SCALE,)

    def load(self, weights: WeightLoader) -> Bind:
        learnt = weights.tensors.read(self.learnt, (1,)).item() if self.learnt else 1
        scaling = Scaling(factor=self.factor * learnt, softcap=self.softcap)

        def bind(binding: Binding) -> list[Command]:
            x, residual = binding[self.inputs[0]], binding.residual_of(self)
            op, logits = binding.step.runtime[SCALE], x is binding.step.logits
            return [op.bind(x, scaling, binding[self], residual=residual, logits=logits)]

        return bind


@attrs.define(kw_only=True, eq=False)
class GeluProduct(Node):
    """The GELU of its first input, times its second."""

    splittable = False

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.inputs

    @property
    def ops(self) -> Sequence[str]:
        return (GELU_PRODUCT,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            gate, x = (binding[each] for each in self.inputs)
            return [binding.step.runtime[GELU_PRODUCT].bind(gate, x, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class Activate(Node):
    activation: Activation

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.inputs

    @property
    def ops(self) -> Sequence[str]:
        return (ACTIVATE,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            op = binding.step.runtime[ACTIVATE]
            return [op.bind(binding[self.inputs[0]], self.activation, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class LayerNorm(Node):
    name: str
    eps: float

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.inputs

    @property
    def ops(self) -> Sequence[str]:
        return (LAYER_NORM,)

    @property
    def float32_parameters(self) -> int:
        return 2 * self.width

    def load(self, weights: WeightLoader) -> Bind:
        norm = weights.layer_norm(self.name, self.width, self.eps)

        def bind(binding: Binding) -> list[Command]:
            op = binding.step.runtime[LAYER_NORM]
            return [op.bind(binding[self.inputs[0]], norm, binding[self])]

        return bind
