"""Estimates of the memory that a model takes, before any weight is read."""

import math

import attrs

from ..cache.groups import CacheGroups
from ..dtypes import DType
from ..model.experts import ExpertsSpec
from ..model.latent import SPLIT_HEADS, LatentSpec, index_scores
from ..model.quantization.schemes import Grouped, Quantization
from ..model.spec import LinearSpec, ModelSpec
from ..platform.declaration import LinearBackendSpec, Platform
from ..units import MIB
from .budget import Footprint, estimate_graph_pool

_FLOAT = DType.FLOAT32.size
# A pool's first graph brings library workspaces; each later one, the driver's record of a layer.
_FIRST_GRAPH_BYTES = 64 * MIB
_GRAPH_BYTES_PER_LAYER = 96 << 10
# Past 512 tokens the device takes longer than the host's launches, and padding would only cost.
_MIXED_TOKENS = (16, *range(32, 256, 32), *range(256, 513, 64))
_MIXED_SEQUENCES = (8, 64)


@attrs.frozen(kw_only=True)
class StepLimits:
    """The most that one step holds, which sizes the engine's fixed buffers."""

    tokens: int
    sequences: int

    @property
    def samples(self) -> int:
        """Rows of logits. A step that needs more runs the output head in slices."""
        return min(max(self.sequences, 32), self.tokens, 256)

    @property
    def graph_buckets(self) -> tuple[int, ...]:
        """The decode batch sizes that get a graph, largest first."""
        largest = min(self.sequences, self.samples)
        sizes = (1, 2, 4, *range(8, 64, 8), *range(64, largest, 32))
        return (largest, *sorted((size for size in sizes if size < largest), reverse=True))

    @property
    def mixed_buckets(self) -> tuple[tuple[int, int], ...]:
        """The tokens and sequences of the steps with a prompt that get a graph, largest first."""
        most = self.graph_buckets[0]
        buckets = {
            (tokens, min(sequences, most, tokens - 1))
            for tokens in (min(size, self.tokens) for size in _MIXED_TOKENS)
            for sequences in (*_MIXED_SEQUENCES, most)
        }
        return tuple(sorted((each for each in buckets if each[1]), reverse=True))


def linear_bytes(layer: LinearSpec, dtype: DType, quantization: Quantization) -> int:
    scheme = quantization.scheme(layer.name)
    if isinstance(scheme, Grouped):
        row = scheme.format.row_bytes(layer.inputs)
    else:
        # An int8 row carries its scale and its sum.
        row = layer.inputs + 2 * _FLOAT if scheme else layer.inputs * dtype.size
    return layer.outputs * (row + _FLOAT * layer.bias)


def weight_bytes(
    model: ModelSpec, dtype: DType, quantization: Quantization, linear: LinearBackendSpec
) -> int:
    def scheme_of(table: str) -> Grouped | None:
        return quantization.table_scheme(table) if linear.shares_tied_weights else None

    def table_bytes(name: str, rows: int, width: int) -> int:
        scheme = scheme_of(name)
        return rows * (scheme.format.row_bytes(width) if scheme else width * dtype.size)

    shared = (
        model.tied_embeddings
        and linear.shares_tied_weights
        and quantization.scheme(model.head.name) == scheme_of(model.embedding)
    )
    embedding = 0 if shared else table_bytes(model.embedding, model.vocab_size, model.hidden_size)
    embedding += sum(table_bytes(each.name, each.outputs, each.inputs) for each in model.tables)
    stored = DType.FLOAT32 if linear.widens_floats else dtype
    layers = sum(
        linear_bytes(layer, stored, quantization) for layer in (*model.linears, model.head)
    )
    # Latent attention absorbs these, so they stay as they are whatever the linear layers do.
    expansions = sum(math.prod(layer.expansion_shape) for layer in _latents(model)) * dtype.size
    return embedding + layers + expansions + model.norm_parameters * _FLOAT


def estimate_footprint(
    model: ModelSpec,
    platform: Platform,
    limits: StepLimits,
    *,
    weights: int,
    activation_dtype: DType,
    context: int,
    cache: CacheGroups,
    count_graphs: bool,
) -> Footprint:
    between_ops = limits.tokens * model.activation_width * activation_dtype.size
    logits = limits.samples * model.vocab_size * _FLOAT
    token_masks = limits.samples * -(-model.vocab_size // 32) * _FLOAT
    logit_edits = 3 * model.vocab_size * _FLOAT
    rope_rows = context + min(context, model.long_rope_after or 0)
    rope_table = rope_rows * model.position_width * _FLOAT
    block_tables = len(cache.groups) * limits.sequences * -(-context // cache.block_size) * _FLOAT
    # A linear op keeps a normalised or quantised copy of its input.
    scratch = limits.tokens * max(layer.inputs for layer in model.linears) * _FLOAT
    sizes = (platform, limits.tokens, activation_dtype.size)
    scratch += max((_latent_scratch(each, context, *sizes) for each in _latents(model)), default=0)
    scratch += max((_experts_scratch(each, *sizes) for each in model.experts), default=0)
    graphs = len(limits.graph_buckets) + platform.mixed_graphs * len(limits.mixed_buckets)
    graph_costs = (_FIRST_GRAPH_BYTES, len(model.attention) * _GRAPH_BYTES_PER_LAYER)
    return Footprint(
        weights=weights,
        activations=between_ops + logits + token_masks + logit_edits + rope_table + block_tables,
        overhead=platform.overhead + scratch,
        graphs=estimate_graph_pool(graph_costs, graphs) if count_graphs else 0,
    )


def _latents(model: ModelSpec) -> list[LatentSpec]:
    return [layer for layer in model.attention if isinstance(layer, LatentSpec)]


def _latent_scratch(
    spec: LatentSpec, context: int, platform: Platform, tokens: int, value_bytes: int
) -> int:
    absorbed = tokens * spec.heads * spec.latent_size * value_bytes
    selected = tokens * spec.indexer.top_k if spec.indexer else 0
    if platform.host_memory:
        # The reference gathers one sequence's cache and widens it, as it does the expansion.
        held = 2 * context * spec.head_size + math.prod(spec.expansion_shape) + 3 * selected
        # The native kernels keep each head's absorbed query beside its result.
        absorbed = 2 * tokens * spec.heads * spec.head_size * value_bytes
    else:
        scores = index_scores(tokens, context) if spec.indexer else 0
        held = max(SPLIT_HEADS, spec.heads) * (spec.latent_size + 4) + scores
    return absorbed + (held + selected) * _FLOAT


def _experts_scratch(spec: ExpertsSpec, platform: Platform, tokens: int, value_bytes: int) -> int:
    # On the host, a clamped gate is applied after the matmul, to gate and up side by side.
    unfused = spec.inner if spec.clamp else 0
    if spec.op not in platform.own_ops:
        # One expert at a time: its three buffers, and float32 copies of the input and the sum.
        return tokens * (6 * spec.width + spec.inner + 6 * unfused + 4 * spec.count) * _FLOAT
    if platform.host_memory:
        # Each of a token's experts has a result, an inner row and a prepared copy of that.
        return (
            tokens * (spec.chosen * (spec.width + 2 * spec.inner + unfused) + spec.count) * _FLOAT
        )
    # Each of a token's experts has a result, an inner row, its int8 copy and five numbers.
    pair = (spec.width + spec.inner) * value_bytes + spec.inner + 5 * _FLOAT
    return tokens * (spec.chosen * pair + spec.width * value_bytes + (spec.count + 2) * _FLOAT)
