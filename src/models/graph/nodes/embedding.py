"""The tokens' embeddings."""

from __future__ import annotations

from collections.abc import Sequence

import attrs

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
