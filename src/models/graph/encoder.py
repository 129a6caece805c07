"""A graph that runs on whole, packed sequences, with no cache and no output head."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.planning.plan import Plan
from ...ports import Command, Runtime
from ..loading.weights import WeightLoader
from .binding import Binding, Step
from .buffers import Buffer, Place, assign_buffers
from .builder import Scope, Trace, Value
from .fusion import fuse
from .graph import needed
from .node import Node
from .nodes.attention import CachedLayer
from .nodes.embedding import Embedding
from .nodes.encoder import Pool
from .nodes.linear import Head

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class EncoderGraph:
    nodes: Sequence[Node]
    """In the order that they run."""
    result: Node
    buffers: Sequence[Buffer]
    places: Mapping[Node, Place]
    float32_parameters: int
    unused: tuple[str, ...]
    """Prefixes of the checkpoint's tensors that nothing should read."""

    @property
    def activation_width(self) -> int:
        return sum(width for buffer in self.buffers for width, _ in buffer.parts)


def trace_encoder(forward: Callable[[Scope], Value], root: str = "model") -> EncoderGraph:
    record = Trace()
    result = forward(Scope(record, root)).node
    nodes = needed(record.nodes, result)
    if any(isinstance(node, Embedding | CachedLayer | Head) for node in nodes):
        raise HexinferError("An encoder has no `embedding`, `attend` or `head`.")
    parameters = sum(node.float32_parameters for node in nodes)
    nodes = fuse(nodes)
    # A last addition may have gone into the op that makes one of its terms.
    if not any(result in node.writes for node in nodes):
        result = nodes[-1]
    buffers, places = assign_buffers(nodes, [result])
    return EncoderGraph(
        nodes=nodes,
        result=result,
        buffers=buffers,
        places=places,
        float32_parameters=parameters,
        unused=tuple(record.unused),
    )


class EncoderCommands(NamedTuple):
    body: Sequence[Command]
    """They run on `StepShape(tokens, sequences)`."""
    pooled: Sequence[Command]
    """Those after the pooling, if there is one. They run on `StepShape(sequences)`."""
    result: Tensor


class Encoder:
    """Loads the weights. No rank shares them out."""

    def __init__(self, graph: EncoderGraph, weights: WeightLoader) -> None:
        self._graph = graph
        self._binds = [node.load(weights) for node in graph.nodes]

    def bind(
        self, runtime: Runtime, plan: Plan, rows: int, given: Mapping[str, Tensor]
    ) -> EncoderCommands:
        """Allocates buffers for so many tokens. `given` has the tensors that the nodes name."""
        graph, device = self._graph, runtime.device
        widths = {buffer: [width for width, _ in buffer.parts] for buffer in graph.buffers}
        whole = {b: device.zeros((rows, sum(w)), plan.activation_dtype) for b, w in widths.items()}
        columns = {
            node: whole[buffer].split(widths[buffer], 1)[part]
            for node, (buffer, part) in graph.places.items()
        }
        nothing = device.zeros((1,), DType.INT32)[:0]
        step = Step(
            plan=plan,
            runtime=runtime,
            tokens=nothing,
            batches=(),
            rope_rows=nothing,
            cache_planes=(),
            sample_rows=nothing,
            logits=nothing,
            put_embeddings=lambda out: [],
            given=given,
        )
        binding = Binding(step, columns, {n: whole[p.buffer] for n, p in graph.places.items()})
        pools = (at for at, node in enumerate(graph.nodes, 1) if isinstance(node, Pool))
        end = next(pools, len(graph.nodes))
        body, pooled = (
            [command for bind in binds for command in bind(binding)]
            for binds in (self._binds[:end], self._binds[end:])
        )
        return EncoderCommands(body, pooled, columns[graph.result])
