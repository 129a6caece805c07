"""Attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from ....domain.dtypes import DType
from ....domain.model.spec import AttentionSpec
from ....ports import (
    SCALE,
    Command,
    LayerCache,
    Scaling,
)
from ....ports.ops.attention import bind_attention
from ...loading.key_bias import check_key_bias
from ...loading.weights import WeightLoader
from ...rope.tables import QueryScale, Rope
from ..binding import Bind, Binding
from ..node import Node
from .linear import Linear
from .rows import RMSNorm, RowOp

if TYPE_CHECKING:
    from torch import Tensor


@attrs.define(kw_only=True, eq=False)
class CachedLayer(Node):
    """What keeps state between steps. Its inputs are overwritten."""

    name: str
    spec: AttentionSpec
    rope: Rope
    layer: int = 0
    """Which of the plan's caches is its own."""

    def rope_table(self, binding: Binding) -> Tensor:
        device, plan = binding.step.runtime.device, binding.step.plan
        return binding.shared(self.rope, lambda: self.rope.table(device, plan))


@attrs.define(kw_only=True, eq=False)
class Attention(CachedLayer):
    """Its inputs are q, k and v, which lie side by side."""

    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    query_scale: QueryScale | None

    @property
    def ops(self) -> Sequence[str]:
        return (SCALE,) if self.query_scale else ()

    @property
    def float32_parameters(self) -> int:
        norms = sum(norm.size for norm in (self.query_norm, self.key_norm) if norm)
        return norms + self.spec.heads * self.spec.sinks

    def check(self, weights: WeightLoader) -> None:
        keys = lineage(self.inputs[1])[-1]
        if isinstance(keys, Linear) and keys.norm and keys.spec.bias:
            check_key_bias(weights, keys.spec, keys.norm.norm(weights), self.spec.head_size)

    def load(self, weights: WeightLoader) -> Bind:
        query_norm, key_norm = (
            each.norm(weights) if each else None for each in (self.query_norm, self.key_norm)
        )
        scales, sinks = weights.kv_scales(self.name), self._sinks(weights)

        def bind(binding: Binding) -> list[Command]:
            step, plan = binding.step, binding.step.plan
            backend = step.runtime.attention[plan.attention_backend]
            cache = LayerCache(plan.kv_cache_dtype, step.cache_planes[self.layer], *scales)
            spec, rope = plan.model.attention[self.layer], self.rope_table(binding)
            batch = step.batches[self.layer]
            storing = attrs.evolve(batch, positions=step.rope_rows)
            qkv, queries = binding.buffer_of(self.inputs[0]), binding[self.inputs[0]]
            return [
                backend.store(
                    qkv, spec, storing, cache, rope=rope, query_norm=query_norm, key_norm=key_norm
                ),
                *self._scale_queries(binding, queries),
                bind_attention(backend, queries, spec, batch, cache, binding[self], sinks),
            ]

        return bind

    def _sinks(self, weights: WeightLoader) -> Tensor | None:
        """Those of this rank's heads."""
        if not self.spec.sinks:
            return None
        sinks = weights.tensor(f"{self.name}.sinks", (self.spec.heads,), DType.FLOAT32)
        return sinks.chunk(weights.plan.ranks)[weights.plan.sharding.rank]

    def _scale_queries(self, binding: Binding, queries: Tensor) -> list[Command]:
        step, scale = binding.step, self.query_scale
        if scale is None or step.plan.max_model_len <= scale.interval:
            return []
        factors = binding.shared(scale, lambda: scale.table(step.runtime.device, step.plan))
        scaling = Scaling(by_position=(factors, step.rope_rows))
        return [step.runtime[SCALE].bind(queries, scaling, queries)]


def lineage(node: Node) -> list[Node]:
    """A value, and back through any row ops to the one that they work on."""
    return [node, *lineage(node.inputs[0])] if isinstance(node, RowOp) else [node]
