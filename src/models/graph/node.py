"""A node of the graph, and what it binds its commands to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

import attrs

from ...domain.model.spec import LinearSpec, Split
from ...domain.planning.plan import Plan
from ...ports import AttentionBatch, Command, Runtime
from ..loading.weights import WeightLoader

if TYPE_CHECKING:
    from torch import Tensor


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


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """The kernels and fixed buffers that the engine runs a step with."""

    plan: Plan
    runtime: Runtime
    tokens: Tensor
    batch: AttentionBatch
    rope_rows: Tensor
    """Each token's row of the rope tables: its position, unless it takes the long rope."""
    cache_planes: Sequence[Mapping[str, Tensor]]
    sample_rows: Tensor
    """The rows of the last hidden state that the output head runs on."""
    logits: Tensor
    put_embeddings: Callable[[Tensor], list[Command]]
    """Writes the embeddings that prompts bring over those of their tokens."""


@attrs.frozen(eq=False)
class Binding:
    """Gives each value its columns of a buffer: `binding[node]`."""

    step: Step
    _columns: Mapping[Node, Tensor]
    _buffers: Mapping[Node, Tensor]
    _shared: dict[Hashable, Tensor] = attrs.field(factory=dict, init=False)

    def __getitem__(self, node: Node) -> Tensor:
        return self._columns[node]

    def buffer_of(self, node: Node) -> Tensor:
        """With the values that lie beside it."""
        return self._buffers[node]

    def residual_of(self, node: Node) -> Tensor | None:
        return None if node.residual is None else self[node.residual]

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """One tensor for all the layers that ask with an equal key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


Bind = Callable[[Binding], list[Command]]
