"""From a `forward` to its graph."""

from collections.abc import Callable, Mapping, Sequence

import attrs

from ...domain.errors import HexinferError
from .buffers import Buffer, Place, assign_buffers
from .builder import Scope, Trace, Value
from .fusion import count_readers, fuse
from .node import Node
from .nodes.attention import Attention, CachedLayer, SharedAttention, lineage
from .nodes.embedding import Embedding
from .nodes.experts import Experts
from .nodes.linear import Head
from .nodes.recurrent import CausalConv, Recurrent
from .nodes.rows import RMSNorm, Scale
from .splitting import split


@attrs.frozen(kw_only=True, eq=False)
class Graph:
    nodes: Sequence[Node]
    """In the order that they run. The head's are the last."""
    embedding: Embedding
    head: Head
    buffers: Sequence[Buffer]
    places: Mapping[Node, Place]
    float32_parameters: int
    overflows_float16: bool
    unused: tuple[str, ...]
    """Prefixes of the checkpoint's tensors that nothing should read."""
    required: tuple[str, ...] = ()
    """Prefixes of tensors that must all be read, where nothing else shows that the model fits."""
    renames: tuple[tuple[str, str], ...] = ()
    """Prefixes of tensors' names as the checkpoint may spell them, and as the nodes do."""
    predictor: Callable[[Scope], Value] | None = None
    """The `forward` of its MTP layer."""

    @property
    def body(self) -> Sequence[Node]:
        return self.nodes[: self.nodes.index(self.head)]


def trace(forward: Callable[[Scope], Value]) -> Graph:
    record = Trace()
    logits = forward(Scope(record, "model"))
    if not isinstance(logits, Value):
        raise HexinferError("A forward must return the logits: `return model.head(x, vocabulary)`.")
    nodes = needed(record.nodes, logits.node)
    embedding, head = _ends(nodes)
    for layer, node in enumerate(each for each in nodes if isinstance(each, CachedLayer)):
        node.layer = layer
    for index, recurrent in enumerate(each for each in nodes if isinstance(each, Recurrent)):
        recurrent.index = index
    parameters = sum(node.float32_parameters for node in nodes)
    split(nodes)
    nodes = fuse(nodes)
    buffers, places = assign_buffers(nodes[: nodes.index(head)], head.reads)
    _check_attention(nodes, places)
    _check_convolutions(nodes, places)
    if any(isinstance(n, Experts) and n.stored.spec.scaled_router and not n.norm for n in nodes):
        raise HexinferError("Experts with GELU must read a norm that nothing else reads.")
    return Graph(
        nodes=nodes,
        embedding=embedding,
        head=head,
        buffers=buffers,
        places=places,
        float32_parameters=parameters,
        overflows_float16=record.overflows_float16,
        unused=tuple(record.unused),
        renames=tuple(record.renames),
        predictor=record.predictor,
    )


def needed(nodes: Sequence[Node], result: Node) -> list[Node]:
    read = {result}
    for node in reversed(nodes):
        if node in read:
            read.update(node.reads)
    return [node for node in nodes if node in read]


def _ends(nodes: Sequence[Node]) -> tuple[Embedding, Head]:
    *scalings, head = lineage(nodes[-1])
    ends = [node for node in nodes if isinstance(node, Embedding | Head)]
    embedding, plain = ends[0], all(isinstance(n, Scale) and not n.residual for n in scalings)
    if not (
        isinstance(embedding, Embedding) and isinstance(head, Head) and plain and len(ends) == 2
    ):
        raise HexinferError(
            "A forward must start from one embedding, and end with one head, whose logits it may "
            "only scale and soft-cap."
        )
    if (embedding.vocabulary, embedding.width) != (head.width, head.spec.inputs):
        raise HexinferError("The embedding and the head must have one vocabulary and one width.")
    if not any(isinstance(node, CachedLayer) for node in nodes):
        raise HexinferError("A forward must attend at least once.")
    return embedding, head


def _check_attention(nodes: Sequence[Node], places: Mapping[Node, Place]) -> None:
    readers = count_readers(nodes)
    for node in nodes:
        if isinstance(node, RMSNorm) and node.size != node.width:
            raise HexinferError(f"{node.name} norms each head, so it must go straight to `attend`.")
        if not isinstance(node, CachedLayer | SharedAttention):
            continue
        if any(readers[each] > 1 for each in node.inputs):
            raise HexinferError(
                f"{node.name} overwrites its inputs, so nothing else may read them."
            )
        buffer = places[node.inputs[0]].buffer
        if isinstance(node, SharedAttention):
            if node.source not in nodes or len(buffer.parts) != 2:
                raise HexinferError(
                    f"q of {node.name} must be the only linear layer of its input, and the "
                    "attention that it shares must be used."
                )
            continue
        if isinstance(node, Attention) and not _side_by_side(node.inputs, places):
            raise HexinferError(
                f"q, k and v of {node.name} must be the three linear layers of one input, in order."
            )


def _check_convolutions(nodes: Sequence[Node], places: Mapping[Node, Place]) -> None:
    for node in nodes:
        if isinstance(node, CausalConv) and not _side_by_side(node.convolved, places):
            raise HexinferError(
                f"{node.name} must convolve consecutive linear layers of one input, in order."
            )


def _side_by_side(values: Sequence[Node], places: Mapping[Node, Place]) -> bool:
    buffer, first = places[values[0]]
    return all(places[each] == (buffer, part) for part, each in enumerate(values, first))
