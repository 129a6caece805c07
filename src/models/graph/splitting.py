"""Deriving tensor parallelism from the graph.

The heads of attention and of recurrent ops, and an MLP's inner channels, are independent. So
the ranks share them out, along with the layers that make them. The linear layer that reads any is
split by its inputs, and gives every rank its whole result. A model that has anything else between
the two runs on one device. Each expert is split as an MLP is, within the op.
"""

from collections.abc import Sequence

import attrs

from ...domain.model.spec import Split
from .node import Node
from .nodes.attention import Attention, lineage
from .nodes.experts import Experts
from .nodes.latent import LatentAttention
from .nodes.linear import GatedLinear, Head, Linear, Matmul
from .nodes.recurrent import CausalConv, Gated, Recurrent, Scan
from .nodes.rows import Activate

# The plan admits only sizes that divide a recurrent op's heads, so equal runs are whole heads.
_EQUAL_RUNS = Split(head_size=1)


def split(nodes: Sequence[Node]) -> None:
    """Sets the split of every value and layer, or of none."""
    spread: dict[Node, Split] = {}
    for node in nodes:
        if isinstance(node, Attention):
            heads = [node, *(each for source in node.inputs for each in lineage(source))]
            spread |= dict.fromkeys(heads, Split(head_size=node.spec.head_size))
        elif isinstance(node, LatentAttention):
            spread |= dict.fromkeys(lineage(node.inputs[0]), Split(head_size=node.spec.query_size))
            spread[node] = Split(head_size=node.spec.value_size)
        elif isinstance(node, GatedLinear):
            spread[node] = Split()
        elif isinstance(node, Activate):
            spread |= dict.fromkeys((node, *node.inputs), Split())
        elif isinstance(node, Recurrent):
            spread |= dict.fromkeys((*node.inputs, *node.writes), _EQUAL_RUNS)
        elif isinstance(node, Gated) and node.inputs[0] in spread:
            spread |= dict.fromkeys((node, *node.inputs), spread[node.inputs[0]])
    if not all(_can_read(node, spread) for node in nodes):
        return
    for value, share in (spread | _tiled(nodes)).items():
        value.split = share
    for node in nodes:
        if isinstance(node, GatedLinear):
            node.gate, node.up = (attrs.evolve(each, split=node.split) for each in node.linears)
        elif isinstance(node, Experts):
            node.stored = attrs.evolve(node.stored, split=True)
        elif isinstance(node, Head):
            node.spec = attrs.evolve(node.spec, split=Split())
        elif isinstance(node, Linear):
            read = node.inputs[0].split if node.inputs[0] in spread else None
            own = attrs.evolve(read, inputs=True) if read else node.split
            node.spec = attrs.evolve(node.spec, split=own)


def _tiled(nodes: Sequence[Node]) -> dict[Node, Split]:
    """The values that go by value head, where those of one key head are not neighbours."""
    tiled: dict[Node, Split] = {}
    for node in nodes:
        if isinstance(node, Scan) and node.spec.tiled:
            for value in (node, *node.inputs[2:]):
                size = value.width // node.spec.heads
                tiled[value] = Split(head_size=size, tiles=node.tiles)
        elif isinstance(node, Gated) and node.inputs[0] in tiled:
            tiled |= dict.fromkeys((node, *node.inputs), tiled[node.inputs[0]])
    for node in nodes:
        if isinstance(node, CausalConv):
            pairs = zip(node.convolved, node.writes, strict=True)
            tiled |= {source: tiled[result] for source, result in pairs if result in tiled}
    return tiled


def _can_read(node: Node, spread: dict[Node, Split]) -> bool:
    if isinstance(node, Linear) and node not in spread:
        return True
    if node in spread and node.residual:
        return False
    if isinstance(node, LatentAttention):  # every rank has the latent, and any indexer, whole
        return spread.keys().isdisjoint(node.inputs[1:])
    wanted = None if isinstance(node, Matmul) else spread.get(node)
    return node.splittable and all(spread.get(each) == wanted for each in node.reads)
