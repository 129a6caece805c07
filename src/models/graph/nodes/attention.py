"""Attention over the paged KV cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import attrs

from ....domain.dtypes import DType
from ....domain.model.spec import AttentionSpec
from ....domain.planning.plan import Plan
from ....ports import (
    RMS_NORM,
    SCALE,
    Command,
    LayerCache,
    Norm,
    Scaling,
)
from ....ports.ops.attention import bind_attention, fused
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
    """Among the model's layers that have a cache."""

    def place(self, plan: Plan) -> int:
        """Which of the plan's caches is its own."""
        return self.layer - plan.stage.start.attention

    def rope_table(self, binding: Binding) -> Tensor:
        device, plan = binding.step.runtime.device, binding.step.plan
        return binding.shared(self.rope, lambda: self.rope.table(device, plan))


@attrs.define(kw_only=True, eq=False)
class Attention(CachedLayer):
    """Its inputs are q, k and v, which lie side by side."""

    query_norm: RMSNorm | None
    key_norm: RMSNorm | None
    query_scale: QueryScale | None
    value_eps: float | None = None
    """With it, each head of v is normed, with no weights."""

    @property
    def ops(self) -> Sequence[str]:
        return [SCALE] * bool(self.query_scale) + [RMS_NORM] * (self.value_eps is not None)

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
        layer = self.place(weights.plan)
        scales, sinks = weights.kv_scales(self.name), self._sinks(weights)

        def bind(binding: Binding) -> list[Command]:
            step, plan = binding.step, binding.step.plan
            backend = step.runtime.attention[plan.attention_backend]
            cache = LayerCache(plan.kv_cache_dtype, step.cache_planes[layer], *scales)
            spec, rope = plan.model.attention[layer], self.rope_table(binding)
            batch = step.batches[layer]
            storing = attrs.evolve(batch, positions=step.rope_rows)
            qkv, queries = binding.joined(self.inputs), binding[self.inputs[0]]
            store = backend.store(
                qkv, spec, storing, cache, rope=rope, query_norm=query_norm, key_norm=key_norm
            )
            between = self._scale_queries(binding, queries)
            attend = bind_attention(backend, queries, spec, batch, cache, binding[self], sinks)
            commands = [store, *between, attend] if between else fused(store, attend)
            return [*self._norm_values(binding), *commands]

        return bind

    def _sinks(self, weights: WeightLoader) -> Tensor | None:
        """Those of this rank's heads."""
        if not self.spec.sinks:
            return None
        sinks = weights.tensor(f"{self.name}.sinks", (self.spec.heads,), DType.FLOAT32)
        return sinks.chunk(weights.plan.ranks)[weights.plan.sharding.rank]

    def _norm_values(self, binding: Binding) -> list[Command]:
        if self.value_eps is None:
            return []
        runtime, size = binding.step.runtime, self.spec.head_size
        ones = binding.shared(
            ("ones", size), lambda: runtime.device.zeros((size,), DType.FLOAT32).fill_(1)
        )
        norm, heads = Norm(ones, self.value_eps), binding[self.inputs[2]].split(size, 1)
        return [runtime[RMS_NORM].bind(head, norm, head) for head in heads]

    def _scale_queries(self, binding: Binding, queries: Tensor) -> list[Command]:
        step, scale = binding.step, self.query_scale
        if scale is None or step.plan.max_model_len <= scale.interval:
            return []
        factors = binding.shared(scale, lambda: scale.table(step.runtime.device, step.plan))
        scaling = Scaling(by_position=(factors, step.rope_rows))
        return [step.runtime[SCALE].bind(queries, scaling, queries)]


@attrs.define(kw_only=True, eq=False)
class SharedAttention(Node):
    """Its input is q alone, which attends over an earlier layer's cache, as that layer does.

    A backend rotates q only as it stores. So q has room for a k and a v, which go to no slot.
    """

    splittable = False

    name: str
    source: Attention
    query_norm: RMSNorm | None

    @property
    def float32_parameters(self) -> int:
        return self.query_norm.size if self.query_norm else 0

    def load(self, weights: WeightLoader) -> Bind:
        norm = self.query_norm.norm(weights) if self.query_norm else None
        layer, spec = self.source.place(weights.plan), self.source.spec
        scales = weights.cache_scales[layer]

        def bind(binding: Binding) -> list[Command]:
            step, plan = binding.step, binding.step.plan
            backend, batch = step.runtime.attention[plan.attention_backend], step.batches[layer]
            cache = LayerCache(plan.kv_cache_dtype, step.cache_planes[layer], *scales)
            nowhere = binding.shared(
                "no slots",
                lambda: step.runtime.device.zeros(batch.slots.shape, DType.INT32).fill_(-1),
            )
            rotating = attrs.evolve(batch, positions=step.rope_rows, slots=nowhere)
            padded, rope = binding.buffer_of(self.inputs[0]), self.source.rope_table(binding)
            return [
                backend.store(padded, spec, rotating, cache, rope=rope, query_norm=norm),
                backend.attend(binding[self.inputs[0]], spec, batch, cache, binding[self]),
            ]

        return bind


def lineage(node: Node) -> list[Node]:
    """A value, and back through any row ops to the one that they work on."""
    return [node, *lineage(node.inputs[0])] if isinstance(node, RowOp) else [node]
