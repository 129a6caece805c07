"""What a node binds its commands to."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.planning.plan import Plan
from ...ports import AttentionBatch, Command, Runtime
from ...ports.ops.state import StateBatch

if TYPE_CHECKING:
    from torch import Tensor

    from .node import Node


@attrs.frozen(kw_only=True, eq=False)
class Step:
    """The kernels and fixed buffers that the engine runs a step with."""

    plan: Plan
    runtime: Runtime
    tokens: Tensor
    batches: Sequence[AttentionBatch]
    """By layer. They differ in their slots and block tables, and only if some have a window."""
    rope_rows: Tensor
    """Each token's row of the rope tables: its position, unless it takes the long rope."""
    axis_positions: Tensor | None = None
    """With M-RoPE, int32 [3, tokens]. `rope_rows` then just counts the tokens."""
    cache_planes: Sequence[Mapping[str, Tensor]]
    states: Sequence[StateBatch] = ()
    """By recurrent op."""
    sample_rows: Tensor
    """The rows of the last hidden state that the output head runs on."""
    logits: Tensor
    put_embeddings: Callable[[Tensor], list[Command]]
    """Writes the embeddings that prompts bring over those of their tokens."""
    lora_slots: Tensor | None = None
    """Each token's slot of LoRA weights, with `enable_lora`."""
    given: Mapping[str, Tensor] = attrs.Factory(dict)
    """What the nodes of an encoder or a speculator read, by name."""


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

    def joined(self, nodes: Sequence[Node]) -> Tensor:
        """Values that lie side by side, as one."""
        buffer = self.buffer_of(nodes[0])
        start = int(self[nodes[0]].storage_offset() - buffer.storage_offset())
        return buffer[:, start : start + sum(self[node].shape[1] for node in nodes)]

    def residual_of(self, node: Node) -> Tensor | None:
        return None if node.residual is None else self[node.residual]

    def shared(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        """One tensor for all the layers that ask with an equal key."""
        if key not in self._shared:
            self._shared[key] = make()
        return self._shared[key]


Bind = Callable[[Binding], list[Command]]
