"""Scenes of latent attention and experts that the interpreter, the compiler and a GPU all take."""

import attrs
import torch

from hexinfer.domain import CacheSpec, ExpertsSpec, IndexerSpec, KVDType, LatentSpec, Layout
from hexinfer.domain.model.latent import latent_planes
from hexinfer.ports import AttentionBatch, LayerCache, LayerNorm, Norm, StepShape, allocate_planes
from support.triton_ops import BLOCK, relative_error

V2_LITE = LatentSpec(heads=16, latent_size=512, rotary_size=64, key_size=128, value_size=128)
V32 = attrs.evolve(V2_LITE, heads=128, indexer=IndexerSpec(64, 128, 2048))
V2_LITE_EXPERTS = ExpertsSpec(count=64, chosen=6, width=2048, inner=1408)


class LatentWorkload:
    """Sequences of (length, queries), in shuffled blocks that follow `unused` others."""

    def __init__(self, runtime, spec, spans, dtype, kv_dtype, unused=0):
        self.backend = runtime.latent_attention["mla_sparse" if spec.indexer else "triton_mla"]
        self.spec, self.spans, self._where = spec, spans, runtime.device.torch_device
        torch.manual_seed(0)
        needs = [-(-length // BLOCK) for length, _ in spans]
        tables = (torch.randperm(sum(needs)) + unused).split(needs)
        planes = CacheSpec(latent_planes(spec, KVDType(kv_dtype)))
        planes = allocate_planes(runtime.device, planes, Layout.NHD, unused + sum(needs), BLOCK)
        for plane in planes.values():
            plane[unused:] = self._normal(*plane[unused:].shape)
        self.cache = LayerCache(KVDType(kv_dtype), planes)
        slots = [(table[:, None] * BLOCK + torch.arange(BLOCK)).flatten() for table in tables]
        self._slots = [each[:n].to(self._where) for each, (n, _) in zip(slots, spans, strict=True)]
        positions = [torch.arange(length - count, length) for length, count in spans]
        lengths, counts = torch.tensor(spans).T
        fields = {
            "positions": torch.cat(positions),
            "slots": torch.cat([s[p] for s, p in zip(slots, positions, strict=True)]),
            "query_starts": counts.cumsum(0) - counts,
            "query_counts": counts,
            "lengths": lengths,
            "block_tables": torch.nn.utils.rnn.pad_sequence(list(tables), batch_first=True),
        }
        self.batch = AttentionBatch(
            **{k: v.to(self._where, torch.int32) for k, v in fields.items()}
        )
        self.shape = StepShape(tokens := int(counts.sum()), len(spans))
        self.queries = self._normal(tokens, spec.heads * spec.query_size).to(dtype)
        self.out = self.queries.new_full((tokens, spec.heads * spec.value_size), torch.nan)
        self.expansion = (self._normal(*spec.expansion_shape) * spec.latent_size**-0.5).to(dtype)
        if index := spec.indexer:
            self.index_queries = self._normal(tokens, index.heads * index.head_size).to(dtype)
            self.index_weights = self._normal(tokens, index.heads).to(dtype)
            self.selected = self.batch.slots.new_zeros(tokens, index.top_k)

    def run(self, *commands):
        self.out.fill_(torch.nan)
        for command in commands:
            command.run(self.shape)

    def bind_stores(self):
        """Of ones, with a rotation that turns nothing."""
        spec, where = self.spec, (self.spec, self.batch, self.cache)
        rope = torch.tensor([1.0, 0.0], device=self._where).repeat_interleave(spec.rotary_size // 2)
        rope = rope.expand(int(self.batch.lengths.max()), -1)
        ones = self.queries.new_ones(self.shape.tokens, spec.head_size)
        norm = Norm(rope.new_ones(spec.latent_size), 0.0)
        stores = [self.backend.store(self.queries, ones, *where, rope=rope, norm=norm)]
        if spec.indexer:
            size = spec.indexer.head_size
            q, norm = self.index_queries, LayerNorm(*rope.new_ones(2, size), 1e-6)
            stores.append(self.backend.store_index(q, ones[:, :size], *where, rope=rope, norm=norm))
        return stores

    def bind_attend(self):
        where = (self.spec, self.batch, self.cache)
        return self.backend.attend(self.queries, *where, self.out, expansion=self.expansion)

    def bind_select(self):
        where = (self.spec, self.batch, self.cache)
        return self.backend.select(self.index_queries, self.index_weights, *where, self.selected)

    def bind_attend_selected(self):
        where = (self.spec, self.selected, self.cache)
        return self.backend.attend_selected(
            self.queries, *where, self.out, expansion=self.expansion
        )

    def held(self, name, slots):
        plane = self.cache.planes[name]
        return plane.view(torch.uint8).flatten(0, 2)[slots].view(plane.dtype).float().double()

    def worst_error(self, sparse=False):
        """Of any sequence's output, against float64 with the keys and values written out."""
        spec, errors = self.spec, []
        for rows, slots, visible in self._sequences():
            if sparse:
                visible = torch.stack([torch.isin(slots, row) for row in self.selected[rows]])
            heads = self.held("latent", slots) @ self.expansion.double().T
            keys, values = heads.unflatten(1, (spec.heads, -1)).tensor_split([spec.key_size], 2)
            q = self.queries[rows].double().unflatten(1, (spec.heads, -1))
            scores = torch.einsum("qhd,khd->hqk", q[..., : spec.key_size], keys)
            scores += q[..., spec.key_size :].transpose(0, 1) @ self.held("rotary", slots).T
            weights = (scores * spec.scale).where(visible, -torch.inf).softmax(-1)
            expected = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)
            errors.append(relative_error(self.out[rows], expected))
        return float(torch.tensor(errors).max())  # unlike max(), it keeps a NaN

    def share_of_best_selected(self):
        """The least, for any token, of float64's best that it selected."""
        index, shares = self.spec.indexer, []
        for rows, slots, visible in self._sequences():
            keys = self.held("index", slots)
            for row, seen in enumerate(visible.sum(1).tolist(), start=rows.start):
                q = self.index_queries[row].double().view(index.heads, -1)
                scores = self.index_weights[row].double() @ (q @ keys[:seen].T).relu()
                best = scores.argsort(descending=True, stable=True)[: index.top_k]
                shares.append(float(torch.isin(slots[best], self.selected[row]).double().mean()))
        return min(shares)

    def _sequences(self):
        start = 0
        for slots, (length, count) in zip(self._slots, self.spans, strict=True):
            seen = torch.arange(length, device=self._where)
            yield slice(start, start := start + count), slots, seen <= seen[-count:, None]

    def _normal(self, *shape):
        return torch.randn(shape, device=self._where)
