"""A paged latent cache, its backend, and what the tests put in it and expect of it."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs
import pytest
import torch
from torch import Tensor

from ...domain import AttentionKind, IndexerSpec, LatentSpec
from ...ports import LayerCache, SparseLatentBackend, StepShape
from ..oracles import attention as attention_oracle
from ..oracles import latent as latent_oracle
from ..oracles.linear import Expected
from .harness import Harness, assert_close, bits
from .paged import Paged, Span

SMALL = LatentSpec(heads=4, latent_size=32, rotary_size=16, key_size=24, value_size=20)
# A whole prompt, a decode, a later chunk, a sequence that sits the step out, and a first token.
MIXED = (Span(19, 19), Span(33, 1), Span(37, 6), Span(5, 0), Span(1, 1))


class Workload(NamedTuple):
    spec: LatentSpec = SMALL
    spans: Sequence[Span] = (Span(18, 3), Span(21, 1))
    block_size: int = 16
    indexer: IndexerSpec = IndexerSpec(heads=3, head_size=32, top_k=12)
    """Only a sparse backend is given it."""


class PagedLatents(Paged):
    spec: LatentSpec

    def __init__(self, harness: Harness, workload: Workload, scale: float = 0.37) -> None:
        declared = harness.variant.backend
        if workload.spec.head_size > (declared.max_head_size or workload.spec.head_size):
            pytest.skip("the backend declares a smaller head size")
        sparse = declared.kind is AttentionKind.SPARSE_MLA
        spec = attrs.evolve(workload.spec, indexer=workload.indexer if sparse else None)
        lengths = [span.length for span in workload.spans]
        super().__init__(harness, spec, lengths, workload.block_size, (scale, 1.0))
        self.latent, self.indexer = (
            harness.runtime.latent_attention[declared.name],
            workload.indexer,
        )
        self.where = (spec, self.batch, self.cache)
        self.rows = sum(max(1, span.queries) for span in workload.spans) + 2

    @property
    def sparse(self) -> SparseLatentBackend:
        assert isinstance(self.latent, SparseLatentBackend), "It lacks the indexer's methods."
        return self.latent

    def buffer(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.harness.empty(self.rows, width, dtype=dtype, strided=True)

    def attention_tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, output and expansion."""
        harness, spec = self.harness, self.spec
        expansion = harness.normal(
            *spec.expansion_shape, dtype=harness.weights, scale=spec.latent_size**-0.5
        )
        q, out = (self.buffer(spec.heads * size) for size in (spec.query_size, spec.value_size))
        return q, out, harness.put(expansion)

    def fill(self, name: str, sequence: int, length: int, *, whole: bool = False) -> Tensor:
        """Writes random values without the backend, and returns them as stored."""
        harness, plane = self.harness, self.cache.planes[name]
        shape = (length, 1, plane.shape[-1])
        values = (
            harness.integers(-1, 2, *shape)
            if whole
            else harness.normal(*shape, dtype=torch.float32)
        )
        stored = (values / self.cache.key_scale).to(plane.dtype)
        self.write(name, self.slots(sequence, torch.arange(length)), stored)
        return stored[:, 0].float().double() * self.cache.key_scale

    def hold_plane(self, name: str, shape: StepShape, heads: Expected) -> None:
        """The step's slots hold these values, and no other has been written."""
        slots, plane = self.batch.slots[: shape.tokens].cpu(), self.read()[name]
        kept, scale = slots >= 0, self.cache.key_scale
        as_key = LayerCache(self.cache.dtype, {"key": plane}, scale)
        expected, tolerance = attention_oracle.stored(as_key, "key", heads)
        found = plane.float().double()[slots[kept]] * scale
        assert_close(f"The {name} plane", found, expected[kept], tolerance[kept])
        touched = (bits(plane).contiguous().view(torch.uint8) != 0xFF).flatten(1).any(1)
        touched[slots[kept]] = False
        assert not touched.any(), f"It wrote the {name} of slot {int(touched.nonzero()[0])}."

    def fill_and_expect(
        self, sequence: int, q: Tensor, visible: Tensor, expansion: Tensor
    ) -> Expected:
        """Fills a sequence's cache, and says what these queries should get from it."""
        latents, rotaries = (
            self.fill(name, sequence, visible.shape[1]) for name in ("latent", "rotary")
        )
        eps = self.harness.eps
        return latent_oracle.attended(q, latents, rotaries, visible, expansion, self.spec, eps)


def rows_of(spans: Sequence[Span]) -> list[tuple[int, slice, Tensor]]:
    """Each sequence that has queries: its number, its rows, and the positions that each sees."""
    found, start = [], 0
    for sequence, (length, queries) in enumerate(spans):
        if queries:
            seen = torch.arange(length)
            visible = seen <= seen[-queries:, None]
            found.append((sequence, slice(start, start := start + queries), visible))
    return found
