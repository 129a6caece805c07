"""Latent attention, dense and sparse.

The expansion is absorbed: it goes into the queries and comes out of the results, so that every
head attends to the cached rows themselves, with dense attention's kernel.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....domain.model.latent import LatentSpec
from ....ports import AttentionBatch, Command, LayerCache, LayerNorm, Norm
from ....ports.ops.latent_checks import (
    check_index_store,
    check_latent_attend,
    check_latent_store,
    check_select,
)
from .commands import NativeOp


class NativeLatent(NativeOp):
    def store(
        self,
        queries: Tensor,
        compressed: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        norm: Norm,
    ) -> Command:
        check_latent_store(queries, compressed, spec, batch, cache, rope, norm)
        tensors = {"queries": queries, "keys": compressed, "rope": rope, "norm": norm.weight}
        numbers = {"heads": spec.heads, "interleaved": spec.interleaved, "eps": norm.eps}
        return self._named(
            "store_latent",
            {**tensors, **batch.tensors(), **cache.planes},
            numbers | {"key_scale": cache.key_scale},
        )

    def attend(
        self,
        queries: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        expansion: Tensor,
    ) -> Command:
        check_latent_attend(queries, spec, batch, cache, out, expansion)
        return self._attend(queries, spec, batch.tensors(), cache, out, expansion)

    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        norm: LayerNorm,
    ) -> Command:
        indexer = check_index_store(queries, keys, spec, batch, cache, rope, norm)
        tensors = {"queries": queries, "keys": keys, "rope": rope, "latent": cache.planes["index"]}
        return self._named(
            "store_latent",
            {**tensors, **batch.tensors(), "norm": norm.weight, "bias": norm.bias},
            {"heads": indexer.heads, "eps": norm.eps, "key_scale": cache.key_scale},
        )

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        selected: Tensor,
    ) -> Command:
        indexer = check_select(queries, weights, spec, batch, cache, selected)
        tensors = {"queries": queries, "weights": weights, "selected": selected}
        return self._named(
            "select",
            {**tensors, **batch.tensors(), "latent": cache.planes["index"]},
            {"heads": indexer.heads, "key_scale": cache.key_scale},
        )

    def attend_selected(
        self,
        queries: Tensor,
        spec: LatentSpec,
        selected: Tensor,
        cache: LayerCache,
        out: Tensor,
        *,
        expansion: Tensor,
    ) -> Command:
        check_latent_attend(queries, spec, selected, cache, out, expansion)
        return self._attend(queries, spec, {"selected": selected}, cache, out, expansion)

    def _attend(
        self,
        queries: Tensor,
        spec: LatentSpec,
        seen: Mapping[str, Tensor],
        cache: LayerCache,
        out: Tensor,
        expansion: Tensor,
    ) -> Command:
        by_head = expansion.view(spec.heads, -1, spec.latent_size)
        to_key, to_value = torch.split(by_head, [spec.key_size, spec.value_size], 1)
        absorbed, mixed = self._scratch(2, len(queries), spec.heads * spec.head_size)
        run = self.executor
        programs = [
            run.bind(
                "head_matmul", {"x": queries, "weights": to_key, "out": absorbed}, {"copies": 1}
            ),
            run.attend(spec, cache, dict(seen), absorbed, mixed),
            run.bind(
                "head_matmul", {"x": mixed, "weights": to_value, "out": out}, {"transposed": 1}
            ),
        ]
        return self._command(run.join(programs))
