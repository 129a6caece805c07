"""Multi-head latent attention, dense or sparse."""

from __future__ import annotations

import attrs

from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from ....domain.model.latent import LatentSpec
from ....ports import (
    Command,
    LayerCache,
    SparseLatentBackend,
)
from ....ports.ops.attention import fused
from ...loading.weights import WeightLoader
from ..binding import Bind, Binding
from .attention import CachedLayer


@attrs.define(kw_only=True, eq=False)
class LatentAttention(CachedLayer):
    """Its inputs are the queries and the compressed keys, then an indexer's q, k and weights."""

    spec: LatentSpec
    eps: float
    """Of the latent's norm, and of the indexer's."""

    @property
    def float32_parameters(self) -> int:
        indexer = self.spec.indexer
        return self.spec.latent_size + (2 * indexer.head_size if indexer else 0)

    def load(self, weights: WeightLoader) -> Bind:
        name, spec = self.name, attrs.evolve(self.spec, heads=self.spec.heads // weights.plan.ranks)
        norm = weights.norm(f"{name}.kv_a_layernorm", spec.latent_size, self.eps)
        expansion = weights.dequantized(f"{name}.kv_b_proj", self.spec.expansion_shape)
        scale, _ = weights.kv_scales(name)
        index_norm = spec.indexer and weights.layer_norm(
            f"{name}.indexer.k_norm", spec.indexer.head_size, self.eps
        )

        def bind(binding: Binding) -> list[Command]:
            step, plan, rope = binding.step, binding.step.plan, self.rope_table(binding)
            backend = step.runtime.latent_attention[plan.attention_backend]
            cache = LayerCache(plan.kv_cache_dtype, step.cache_planes[self.place(plan)], scale)
            queries, compressed, *index = (binding[each] for each in self.inputs)
            where, out = (spec, step.batches[self.place(plan)], cache), binding[self]
            store = backend.store(queries, compressed, *where, rope=rope, norm=norm)
            if not (spec.indexer and index_norm):
                return fused(store, backend.attend(queries, *where, out, expansion=expansion))
            if not isinstance(backend, SparseLatentBackend):
                raise HexinferError(
                    "The backend declares sparse MLA, and is no SparseLatentBackend."
                )
            (q, k, head_weights), shape = index, (plan.limits.tokens, spec.indexer.top_k)
            selected = binding.shared(shape, lambda: step.runtime.device.zeros(shape, DType.INT32))
            return [
                store,
                backend.store_index(q, k, *where, rope=rope, norm=index_norm),
                backend.select(q, head_weights, *where, selected),
                backend.attend_selected(queries, spec, selected, cache, out, expansion=expansion),
            ]

        return bind
