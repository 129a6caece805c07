"""Fusing nodes into the ops that the ports have. A Llama layer comes out as six commands."""

from collections import Counter
from collections.abc import Sequence

from .node import Node
from .nodes.attention import Attention
from .nodes.linear import GatedLinear, Linear, Matmul
from .nodes.rows import RMSNorm, Scale


def fuse(nodes: Sequence[Node]) -> list[Node]:
    return _link(_fuse_siblings(_fuse_norms(_fuse_residuals(nodes))))


def count_readers(nodes: Sequence[Node]) -> Counter[Node]:
    return Counter(value for node in nodes for value in node.reads)


def _fuse_residuals(nodes: Sequence[Node]) -> list[Node]:
    """An addition goes into the op that makes one of its terms, which then runs in its place."""
    readers = count_readers(nodes)
    fused: dict[Node, Node] = {}
    order: dict[Node, None] = {}
    for node in nodes:
        node.inputs = [fused.get(each, each) for each in node.inputs]
        node.residual = node.residual and fused.get(node.residual, node.residual)
        if isinstance(node, Scale) and node.only_adds and node.residual:
            for term, other in (node.reads, node.reads[::-1]):
                if term.takes_residual and not term.residual and readers[term] == 1:
                    term.residual, fused[node] = other, term
                    del order[term]
                    break
        order[fused.get(node, node)] = None
    return list(order)


def _fuse_norms(nodes: Sequence[Node]) -> list[Node]:
    """A norm that only matmuls read goes into each of them."""
    readers = count_readers(nodes)
    matmuls = [node for node in nodes if isinstance(node, Matmul)]
    multiplied = Counter(node.inputs[0] for node in matmuls)
    for node in matmuls:
        norm = node.inputs[0]
        if not isinstance(norm, RMSNorm) or norm.size != norm.width or norm.residual:
            continue
        if multiplied[norm] == readers[norm]:
            node.norm, node.inputs = norm, [*norm.inputs]
    fused = {node.norm for node in matmuls}
    return [node for node in nodes if node not in fused]


def _fuse_siblings(nodes: Sequence[Node]) -> list[Node]:
    """Linear layers of one input become one matmul, where the first of them was."""
    firsts: dict[object, Linear] = {}
    kept = []
    for node in nodes:
        if isinstance(node, Linear) and not node.residual and not node.inputs[0].split:
            first = firsts.setdefault((node.inputs[0], node.norm), node)
            if first is not node:
                first.siblings.append(node)
                continue
        kept.append(node)
    return kept


def _link(nodes: list[Node]) -> list[Node]:
    """Tells matmuls what reads them, by which they are balanced if quantised at load."""
    readers = count_readers(nodes)
    values = {node.inputs[2] for node in nodes if isinstance(node, Attention)}
    for node in nodes:
        if isinstance(node, Linear):
            node.value = next((each.spec for each in node.writes if each in values), None)
            inner = node.inputs[0]
            if (
                isinstance(inner, GatedLinear)
                and readers[inner] == 1
                and not (node.norm or node.siblings)
            ):
                inner.down = node
    return nodes
