"""The attention backends, over the C++ module."""

import attrs
from torch import Tensor

from ....domain.model.spec import AttentionSpec
from ....ports import (
    AttentionBatch,
    Command,
    LayerCache,
    Norm,
    check_attend,
    check_store,
)
from ....ports.ops.checks import check_packed_attend, check_packed_store
from .commands import NativeOp
from .turboquant import with_tables


class NativeAttention(NativeOp):
    """The C++ goes by the planes' own dtype. The ports' checks hold that against `cache.dtype`."""

    def store(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Command:
        check_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        return self._command(
            self.executor.store(spec, cache, batch.tensors(), qkv, rope, query_norm, key_norm)
        )

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Command:
        check_attend(queries, spec, batch, cache, out, prefix_lm=True, sinks=sinks)
        layer = (spec, _with_sinks(cache, sinks), batch.tensors())
        return self._command(self.executor.attend(*layer, queries, out))


class NativePackedAttention(NativeOp):
    def store(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Command:
        check_packed_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        layer = (spec, with_tables(cache, spec), batch.tensors())
        return self._command(self.executor.store(*layer, qkv, rope, query_norm, key_norm))

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Command:
        check_packed_attend(queries, spec, batch, cache, out, sinks)
        layer = (spec, _with_sinks(with_tables(cache, spec), sinks), batch.tensors())
        return self._command(self.executor.attend(*layer, queries, out))


def _with_sinks(cache: LayerCache, sinks: Tensor | None) -> LayerCache:
    """The C++ takes all of a layer's own tensors by name."""
    return cache if sinks is None else attrs.evolve(cache, planes={**cache.planes, "sinks": sinks})
