"""The sizes that the plan reads, added up from the graph."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.model.latent import LatentSpec
from ...domain.model.quantization.mxfp4 import StackedMXFP4
from ...domain.model.quantization.schemes import W8A8, Quantization, Scheme
from ...domain.model.spec import (
    AttentionKind,
    AttentionSpec,
    Boundary,
    LinearSpec,
    MatmulSpec,
    ModelSpec,
)
from .graph import Graph
from .node import Node
from .nodes.attention import Attention, CachedLayer
from .nodes.embedding import Lookup
from .nodes.experts import Experts
from .nodes.linear import GatedLinear, Linear
from .nodes.recurrent import Recurrent
from .nodes.rows import RMSNorm
from .stages import find_cuts

_T = TypeVar("_T")


def describe(
    graph: Graph,
    *,
    architecture: str,
    dtype: DType,
    tied_embeddings: bool,
    quantization: Quantization,
    fp8_cache: bool,
) -> ModelSpec:
    nodes = graph.nodes
    layers = [node for node in nodes if isinstance(node, CachedLayer)]
    ropes = {layer.rope for layer in layers}
    query_scales = {n.query_scale for n in layers if isinstance(n, Attention) and n.query_scale}
    experts = frozenset(node.stored.spec for node in nodes if isinstance(node, Experts))
    kind = _one("kind of attention", (_kind(layer.spec) for layer in layers))
    if fp8_cache and kind is not AttentionKind.DENSE:
        raise HexinferError(
            f"{architecture} has latent attention, whose cache takes no stored scales. "
            "Use a conversion with no kv_cache_scheme."
        )
    stacked = any(isinstance(scheme, StackedMXFP4) for scheme in quantization.schemes)
    if stacked and not (experts and all(spec.clamp for spec in experts)):
        raise HexinferError(
            f"The quant_method mxfp4 is only for gpt-oss's experts, and not for {architecture}. "
            "Use another conversion, such as compressed-tensors' MXFP4."
        )
    for node in nodes:
        if isinstance(node, Experts):
            _check_schemes(node, quantization)
    linears = {node: node.linears for node in nodes}  # experts make theirs anew each time
    recurrent = [node for node in nodes if isinstance(node, Recurrent)]
    spread_norms = (node.width for node in nodes if isinstance(node, RMSNorm) and node.split)
    return ModelSpec(
        architecture=architecture,
        dtype=dtype,
        vocab_size=graph.embedding.vocabulary,
        hidden_size=graph.embedding.width,
        max_positions=min(rope.max_positions for rope in ropes),
        attention=tuple(layer.spec for layer in layers),
        states=tuple(node.state for node in recurrent),
        state_shares=math.gcd(*(node.shares for node in recurrent)),
        linears=tuple(layer for own in linears.values() for layer in own),
        adaptable=tuple(
            MatmulSpec(tuple(node.linears), gated=isinstance(node, GatedLinear))
            for node in nodes
            if isinstance(node, Linear | GatedLinear)
        ),
        embedding=graph.embedding.name,
        tables=tuple(node.table for node in nodes if isinstance(node, Lookup)),
        head=graph.head.spec,
        tied_embeddings=tied_embeddings,
        norm_parameters=graph.float32_parameters,
        activation_width=sum(width for buffer in graph.buffers for width, _ in buffer.parts),
        ops=frozenset(op for node in nodes for op in node.ops),
        position_width=sum(rope.head_size for rope in ropes) + len(query_scales),
        long_rope_after=_one("length for longrope", (r.long.after for r in ropes if r.long)),
        spread_norm_width=max(spread_norms, default=0),
        overflows_float16=graph.overflows_float16,
        kind=kind or AttentionKind.DENSE,
        experts=experts,
        cuts=tuple(_boundaries(graph, linears)),
        quantization=quantization,
        fp8_cache=fp8_cache,
    )


def _boundaries(graph: Graph, linears: Mapping[Node, Sequence[LinearSpec]]) -> Iterator[Boundary]:
    before = Counter[str]()
    for cut in find_cuts(graph.body, graph.head.reads):
        for node in graph.nodes[before["nodes"] : cut]:
            before.update(
                nodes=1,
                attention=int(isinstance(node, CachedLayer)),
                states=int(isinstance(node, Recurrent)),
                linears=len(linears[node]),
                adaptable=int(isinstance(node, Linear | GatedLinear)),
                tables=int(isinstance(node, Lookup)),
            )
        yield Boundary(**before)


def _check_schemes(experts: Experts, quantization: Quantization) -> None:
    firsts: dict[str, tuple[str, Scheme | None]] = {}
    for layer in experts.linears if quantization.targets else ():
        scheme = quantization.scheme(layer.name)
        first, expected = firsts.setdefault(layer.name.rpartition(".")[2], (layer.name, scheme))
        if isinstance(scheme, W8A8) and not (scheme.dynamic and scheme.symmetric):
            raise HexinferError(
                f"{layer.name} is an expert, whose int8 inputs must be dynamic and symmetric. "
                "Use another conversion; --quantization w8a8 makes floats int8."
            )
        if scheme != expected:
            raise HexinferError(
                f"{layer.name} is quantised differently from {first}, and a layer's experts must "
                "be alike. Use another conversion."
            )


def _kind(spec: AttentionSpec) -> AttentionKind:
    if not isinstance(spec, LatentSpec):
        return AttentionKind.DENSE
    return AttentionKind.SPARSE_MLA if spec.indexer else AttentionKind.MLA


def _one(what: str, values: Iterable[_T]) -> _T | None:
    distinct = set(values)
    if len(distinct) > 1:
        raise HexinferError(f"A model's layers must share one {what}.")
    return next(iter(distinct), None)
