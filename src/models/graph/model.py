"""A graph with its weights loaded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...ports import Command
from ..loading.weights import WeightLoader
from ..rope.multi_axis import GatherRope
from .binding import Binding, Step
from .buffers import Buffer
from .graph import Graph
from .nodes.attention import CachedLayer

if TYPE_CHECKING:
    from torch import Tensor


class ModelCommands(NamedTuple):
    body: Sequence[Command]
    """From tokens to the last hidden state."""
    head: Sequence[Command]
    """From its selected rows to logits. It may run several times after one body."""


class Model:
    def __init__(self, graph: Graph, weights: WeightLoader) -> None:
        for node in graph.nodes:
            node.check(weights)
        self._graph, self.loras = graph, weights.loras
        self._binds = [node.load(weights) for node in graph.nodes]
        self.ends = (weights.embedding(graph.embedding.name), weights.head())
        """Its embedding table and output head, which a speculator may share."""

    def bind(self, step: Step) -> ModelCommands:
        """Allocates the buffers between ops."""
        graph = self._graph
        whole, parts = {}, {}
        for buffer in graph.buffers:
            whole[buffer], parts[buffer] = _allocate(buffer, step)
        head = graph.nodes.index(graph.head)
        columns = {node: parts[buffer][part] for node, (buffer, part) in graph.places.items()}
        binding = Binding(
            step,
            columns | dict.fromkeys(graph.nodes[head:], step.logits),
            {node: whole[place.buffer] for node, place in graph.places.items()},
        )
        ropes = _gather_ropes(graph, binding)
        return ModelCommands(
            [*ropes, *(command for bind in self._binds[:head] for command in bind(binding))],
            [command for bind in self._binds[head:] for command in bind(binding)],
        )


def _gather_ropes(graph: Graph, binding: Binding) -> list[Command]:
    """With M-RoPE, the table that the layers share is made anew for each step."""
    step, commands = binding.step, list[Command]()
    if step.axis_positions is None or step.plan.model.vision is None:
        return commands
    device, axes = step.runtime.device, step.plan.model.vision.rope_axes
    for rope in dict.fromkeys(node.rope for node in graph.nodes if isinstance(node, CachedLayer)):
        gather = GatherRope(device, rope.table(device, step.plan), step.axis_positions, axes)
        binding.shared(rope, gather.table)
        commands.append(gather)
    return commands


def _allocate(buffer: Buffer, step: Step) -> tuple[Tensor, Sequence[Tensor]]:
    plan = step.plan
    widths = [
        len(plan.sharding.runs(width, split.head_size)[plan.rank]) if split else width
        for width, split in buffer.parts
    ]
    whole = step.runtime.device.zeros((plan.limits.tokens, sum(widths)), plan.activation_dtype)
    return whole, whole.split(widths, 1)
