"""What only a graph with no cache has: its inputs, rope, attention and pooling.

They read the step's `given` tensors by name.
"""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ....domain.model.spec import AttentionSpec, LinearSpec
from ....ports import MEAN_POOL, ROPE, SCALE, VARLEN_ATTENTION, Command, Scaling
from ....ports.ops.linear import EMBED
from ...loading.weights import WeightLoader
from ...rope.tables import Rope
from ..binding import Bind, Binding
from ..node import Node
from .rows import RMSNorm

STARTS = "starts"
"""int32 [sequences + 1]: each sequence's first row, and then the end of the last."""
POSITIONS = "positions"
"""int32 [tokens]: each token's row of the rope table."""
POOLED_FIRSTS, POOLED_COUNTS = "pooled firsts", "pooled counts"
"""int32 [sequences]: the rows of each whose mean is taken."""


@attrs.define(kw_only=True, eq=False)
class Input(Node):
    """A copy of given floats, in the activations' dtype."""

    name: str

    @property
    def ops(self) -> Sequence[str]:
        return (SCALE,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            step = binding.step
            return [step.runtime[SCALE].bind(step.given[self.name], Scaling(), binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class Table(Node):
    """A table's rows, by given indices."""

    table: LinearSpec
    by: str

    @property
    def ops(self) -> Sequence[str]:
        return (EMBED,)

    def load(self, weights: WeightLoader) -> Bind:
        table = weights.table(self.table)

        def bind(binding: Binding) -> list[Command]:
            step = binding.step
            return [step.runtime.embed.bind(step.given[self.by], table, binding[self])]

        return bind


@attrs.define(kw_only=True, eq=False)
class Rotary(Node):
    rope: Rope | str
    """Or the name of a given table."""
    norm: RMSNorm | None

    @property
    def may_overwrite(self) -> Sequence[Node]:
        return self.inputs

    @property
    def ops(self) -> Sequence[str]:
        return (ROPE,)

    @property
    def float32_parameters(self) -> int:
        return self.norm.size if self.norm else 0

    def load(self, weights: WeightLoader) -> Bind:
        norm, rope = self.norm.norm(weights) if self.norm else None, self.rope

        def bind(binding: Binding) -> list[Command]:
            step, x = binding.step, binding[self.inputs[0]]
            if isinstance(rope, str):
                table = step.given[rope]
            else:
                table = binding.shared(rope, lambda: rope.table(step.runtime.device, step.plan))
            positions = step.given[POSITIONS]
            return [step.runtime[ROPE].bind(x, table, positions, binding[self], norm=norm)]

        return bind


@attrs.define(kw_only=True, eq=False)
class VarlenAttention(Node):
    """Its inputs are q, k and v."""

    spec: AttentionSpec
    causal: bool

    @property
    def ops(self) -> Sequence[str]:
        return (VARLEN_ATTENTION,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            op, starts = binding.step.runtime[VARLEN_ATTENTION], binding.step.given[STARTS]
            q, k, v = (binding[each] for each in self.inputs)
            return [op.bind((q, k, v), self.spec, starts, binding[self], causal=self.causal)]

        return bind


@attrs.define(kw_only=True, eq=False)
class Pool(Node):
    """It and all that follows have a row for each sequence."""

    @property
    def ops(self) -> Sequence[str]:
        return (MEAN_POOL,)

    def load(self, weights: WeightLoader) -> Bind:
        def bind(binding: Binding) -> list[Command]:
            step, x = binding.step, binding[self.inputs[0]]
            firsts, counts = step.given[POOLED_FIRSTS], step.given[POOLED_COUNTS]
            return [step.runtime[MEAN_POOL].bind(x, firsts, counts, binding[self])]

        return bind
