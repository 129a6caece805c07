"""A node of the graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

import attrs

from ...domain.model.spec import LinearSpec, Split
from ..loading.weights import WeightLoader
from .binding import Bind


@attrs.define(kw_only=True, eq=False)
class Node:
    """An op, and the value of [tokens, width] that it gives."""

    takes_residual: ClassVar[bool] = False
    splittable: ClassVar[bool] = True

    width: int
    inputs: list[Node] = attrs.Factory(list)
    residual: Node | None = None
    """It is added to the result."""
    split: Split | None = None
    """How the result's columns are dealt out to the ranks. With None, each has them all."""
    spare: int = 0
    """Columns after what it writes, for the op that reads it to work in."""

    @property
    def reads(self) -> Sequence[Node]:
        return [*self.inputs, self.residual] if self.residual else self.inputs

    @property
    def writes(self) -> Sequence[Node]:
        """The values that it sets side by side in one buffer."""
        return (self,)

    @property
    def may_overwrite(self) -> Sequence[Node]:
        """What it reads and could write its result over, the best first."""
        return (self.residual,) if self.residual and self.residual not in self.inputs else ()

    @property
    def ops(self) -> Sequence[str]:
        """Those that it binds, besides attention's."""
        return ()

    @property
    def linears(self) -> Sequence[LinearSpec]:
        return ()

    @property
    def float32_parameters(self) -> int:
        return 0

    def check(self, weights: WeightLoader) -> None:
        """Refuses a checkpoint that it cannot run as planned, before anything is loaded."""

    def load(self, weights: WeightLoader) -> Bind:
        """Loads its weights. The result may be called for several bindings."""
        raise NotImplementedError
