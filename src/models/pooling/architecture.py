"""One checkpoint's pooling model: its graph, and the sizes that the plan reads."""

from collections.abc import Callable, Sequence

import attrs

from ...domain.dtypes import DType
from ...domain.json_fields import Fields
from ...domain.model.pooling import PoolingSpec
from ...domain.model.quantization.config import read_quantization
from ...domain.model.spec import LinearSpec, ModelSpec
from ..architecture import architecture_name, named_dtype, quantization_section
from ..graph.builder import Scope, Value
from ..graph.encoder import trace_encoder
from ..graph.nodes.encoder import Pool, Rotary, Table
from ..graph.nodes.rows import LayerNorm
from ..rope.tables import Rope

TOKENS, TOKEN_TYPES = "tokens", "token types"
"""int32 [tokens], as the graph is given them."""


class PoolingArchitecture:
    def __init__(
        self,
        config: Fields,
        forward: Callable[[Scope], Value],
        pooling: PoolingSpec,
        *,
        max_positions: int,
        roots: Sequence[str] = ("model.",),
        unused: Sequence[str] = (),
    ) -> None:
        """`roots` are the prefixes under which checkpoints keep what the graph has in `model.`."""
        self.graph = graph = trace_encoder(forward)
        prefixes = (("lm_head", "lm_head"), *((root, "model.") for root in (*roots, "")))
        # The first BERT checkpoints have TensorFlow's names.
        older = (
            (f"{root}{node.name.removeprefix('model.')}.{stored}", f"{node.name}.{ours}")
            for node in graph.nodes
            if isinstance(node, LayerNorm)
            for root in (*roots, "")
            for stored, ours in (("gamma", "weight"), ("beta", "bias"))
        )
        self.renames = (*older, *prefixes)
        self.unused = ("lm_head", *(f"model.{name}" for name in unused))
        """Prefixes of tensors that need no warning if nothing reads them."""
        tables = {node.by: node.table for node in graph.nodes if isinstance(node, Table)}
        words = tables.pop(TOKENS)
        pool = next(at for at, node in enumerate(graph.nodes) if isinstance(node, Pool))
        pooled = tuple(layer.name for node in graph.nodes[pool:] for layer in node.linears)
        ropes = {node.rope for node in graph.nodes if isinstance(node, Rotary)}
        quantization = read_quantization(quantization_section(config)).with_renames(prefixes)
        self.spec = ModelSpec(
            architecture=architecture_name(config),
            dtype=named_dtype(config, DType.FLOAT32),
            vocab_size=words.outputs,
            hidden_size=words.inputs,
            max_positions=max_positions,
            attention=(),
            linears=tuple(layer for node in graph.nodes for layer in node.linears),
            embedding=words.name,
            tables=tuple(tables.values()),
            head=LinearSpec("lm_head", 0, words.inputs),
            tied_embeddings=False,
            norm_parameters=graph.float32_parameters,
            activation_width=graph.activation_width,
            ops=frozenset(op for node in graph.nodes for op in node.ops),
            position_width=sum(rope.head_size for rope in ropes if isinstance(rope, Rope)),
            quantization=quantization,
            pooling=attrs.evolve(pooling, pooled_layers=pooled),
        )
