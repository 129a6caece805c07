"""The tokens' embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

from ....domain.model.spec import LinearSpec
from ....ports import (
    SCALE,
    Command,
    Scaling,
)
from ....ports.ops.linear import EMBED
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from ..node import Node


@attrs.define(kw_only=True, eq=False)
class Embedding(Node):
    name: str
    vocabulary: int
    scale: float

    @property
    def ops(self) -> Sequence[str]:
        return (EMBED,) if self.scale == 1 else (EMBED, SCALE)

    def load(self, weights: WeightLoader) -> Bind:
        table = weights.embedding(self.name)

        def bind(binding: Binding) -> list[Command]:
            step, out = binding.step, binding[self]
            commands = [step.runtime.embed.bind(step.tokens, table, out)]
            if self.scale != 1:
                commands.append(step.runtime[SCALE].bind(out, Scaling(factor=self.scale), out))
            return commands + step.put_embeddings(out)

        return bind


@attrs.define(kw_only=True, eq=False)
class Lookup(Node):
    """The tokens' rows of a further table, cut into several values. It is the first of them."""

    splittable = False

    table: LinearSpec
    scale: float
    others: list[Node]

    @property
    def writes(self) -> Sequence[Node]:
        return (self, *self.others)

    @property
    def ops(self) -> Sequence[str]:
        return (EMBED, SCALE)

    def load(self, weights: WeightLoader) -> Bind:
        table = weights.table(self.table)

        def bind(binding: Binding) -> list[Command]:
            step, out = binding.step, binding.buffer_of(self)
            return [
                step.runtime.embed.bind(step.tokens, table, out),
                step.runtime[SCALE].bind(out, Scaling(factor=self.scale), out),
            ]

        return bind
