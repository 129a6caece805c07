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
from .stages import crossing

if TYPE_CHECKING:
    from torch import Tensor


class ModelCommands(NamedTuple):
    body: Sequence[Command]
    """From tokens to the last hidden state."""
    head: Sequence[Command]
    """From its selected rows to logits. It may run several times after one body."""
    incoming: Sequence[Tensor] = ()
    """In a pipeline: what the stage before gives its body or, on the first stage, its head."""
    outgoing: Sequence[Tensor] = ()


class Model:
    """In a pipeline it has one stage's run of the body. Only the first has the head."""

    def __init__(self, graph: Graph, weights: WeightLoader) -> None:
        self._graph, self._stage, self.loras = graph, weights.plan.stage, weights.loras
        body = self._stage.own("nodes", graph.body)
        head = () if self._stage.number else graph.nodes[len(graph.body) :]
        for node in (*body, *head):
            node.check(weights)
        self._body = [node.load(weights) for node in body]
        self._head = [node.load(weights) for node in head]
        self.ends = (weights.embedding(graph.embedding.name), weights.head()) if head else None
        """Its embedding table and output head, which a speculator may share."""

    def bind(self, step: Step) -> ModelCommands:
        """Allocates the buffers between ops."""
        graph, stage, body = self._graph, self._stage, self._graph.body
        whole, parts = {}, {}
        for buffer in graph.buffers:
            whole[buffer], parts[buffer] = _allocate(buffer, step)
        columns = {node: parts[buffer][part] for node, (buffer, part) in graph.places.items()}
        binding = Binding(
            step,
            columns | dict.fromkeys(graph.nodes[len(body) :], step.logits),
            {node: whole[place.buffer] for node, place in graph.places.items()},
        )
        ropes = _gather_ropes(graph, binding)
        edges = (stage.start.nodes or len(body), stage.end.nodes) if stage.end else ()
        return ModelCommands(
            [*ropes, *(command for bind in self._body for command in bind(binding))],
            [command for bind in self._head for command in bind(binding)],
            *([columns[value] for value in crossing(body, graph.head.reads, at)] for at in edges),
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
