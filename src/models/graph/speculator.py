"""What a head's `forward` is written with, and the pass that taps a graph's hidden states."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from ...domain.model.spec import LinearSpec
from .builder import Value
from .graph import Graph
from .node import Node
from .nodes.linear import Matmul
from .nodes.rows import RMSNorm
from .nodes.speculator import Concat, Gather, ReducedHead, Tap

if TYPE_CHECKING:
    from torch import Tensor

OWN_STATES = "own states"
"""[tokens + 1, width]: what the head's last run left, and then a row of zeros."""
TARGET_ROWS, OWN_ROWS = "target rows", "own rows"
"""int32 [tokens]. Each token reads the target's states or the head's, and the other's zeros."""
_LAYER_INPUT = re.compile(r"\.layers\.\d+\.input_layernorm$")


class HiddenState(NamedTuple):
    layer: int
    """The one that it goes into. -1 is the output head."""
    normed: bool = False


def target_table(index: int) -> str:
    """The name of a table like `OWN_STATES`, from the target's last step."""
    return f"target states {index}"


def target_states(tokens: Value, count: int, width: int) -> list[Value]:
    """Those of the positions before `tokens`."""
    nodes = (Gather(width=width, table=target_table(n), by=TARGET_ROWS) for n in range(count))
    return [tokens.trace.add(node) for node in nodes]


def or_own_state(x: Value) -> Value:
    """After a draft token the target has no state, so `x` is zero, and the head's own stands in."""
    return x + x.trace.add(Gather(width=x.width, table=OWN_STATES, by=OWN_ROWS))


def concat(values: Sequence[Value]) -> Value:
    node = Concat(inputs=[x.node for x in values], width=sum(x.width for x in values))
    return values[0].trace.add(node)


def reduced_head(x: Value, vocabulary: int, tokens: int, offsets: str) -> Value:
    """Logits over `vocabulary`, of which `lm_head` computes `tokens`."""
    spec = LinearSpec("lm_head", tokens, x.width)
    return x.trace.add(ReducedHead(inputs=[x.node], width=vocabulary, spec=spec, offsets=offsets))


def layer_inputs(graph: Graph) -> list[Node]:
    """The first node of each layer, which reads the hidden state, and then the output head."""
    firsts: dict[str, Node] = {}
    for node in graph.nodes:
        norm = node.norm if isinstance(node, Matmul) else node
        if isinstance(norm, RMSNorm) and _LAYER_INPUT.search(norm.name):
            firsts.setdefault(norm.name, node)
    return [*firsts.values(), graph.head]


def tapped(graph: Graph, tables: Mapping[HiddenState, Tensor]) -> Graph:
    """The same graph, which also leaves each of these states in its table."""
    nodes, readers = list(graph.nodes), layer_inputs(graph)
    for (layer, normed), table in tables.items():
        reader = readers[layer]
        norm = reader.norm if normed and isinstance(reader, Matmul) else None
        tap = Tap(inputs=reader.inputs[:1], width=table.shape[1], out=table[:-1], norm=norm)
        nodes.insert(nodes.index(reader), tap)
    return attrs.evolve(graph, nodes=nodes)
