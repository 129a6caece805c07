"""Latent attention in torch, dense and sparse.

The expansion is absorbed: it goes into the queries and comes out of the results, so that every
head attends to the cached latents themselves.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ...domain.model.latent import LatentSpec
from ...ports import AttentionBatch, Command, LayerCache, Norm, StepShape
from ...ports.ops.latent import LayerNorm
from ...ports.ops.latent_checks import (
    check_index_store,
    check_latent_attend,
    check_latent_store,
    check_select,
)
from .command import HostCommand, indexable, indices, leading, rms_norm, sequences

# Queries are taken so many scores or gathered values at a time, which bounds the temporaries.
_AT_ONCE = 1 << 22


class ReferenceLatent:
    def __init__(self) -> None:
        self._widened: dict[tuple[torch.Size, torch.device], Tensor] = {}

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

        def run(shape: StepShape) -> None:
            angles, slots = _places(batch, cache, rope, shape.tokens)
            q = leading(queries, shape.tokens).unflatten(1, (spec.heads, spec.query_size))
            sizes = [spec.latent_size, spec.rotary_size]
            latent, key = leading(compressed, shape.tokens).float().split(sizes, 1)
            _rotate(q[..., spec.key_size :], angles[:, None], spec.interleaved)
            _write(cache, "latent", slots, rms_norm(latent, norm))
            _write(cache, "rotary", slots, _rotate(key.clone(), angles, spec.interleaved))

        return HostCommand(run)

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

        def run(shape: StepShape) -> None:
            rows_in, rows_out = leading(queries, shape.tokens), leading(out, shape.tokens)
            attend = _attention(spec, self._float(expansion))
            for rows, slots in _sequences(batch, cache, shape):
                latents, keys = _read(cache, "latent", slots), _read(cache, "rotary", slots)
                for piece, visible in _causal_pieces(rows, slots, spec.heads):
                    rows_out[piece] = attend(rows_in[piece], latents, keys, visible)

        return HostCommand(run)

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

        def run(shape: StepShape) -> None:
            angles, slots = _places(batch, cache, rope, shape.tokens)
            q = leading(queries, shape.tokens).unflatten(1, (indexer.heads, indexer.head_size))
            given = leading(keys, shape.tokens).float()
            k = torch.layer_norm(given, given.shape[1:], norm.weight, norm.bias, norm.eps)
            _rotate(q[..., : spec.rotary_size], angles[:, None], interleaved=False)
            _rotate(k[:, : spec.rotary_size], angles, interleaved=False)
            _write(cache, "index", slots, k)

        return HostCommand(run)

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

        def run(shape: StepShape) -> None:
            q = leading(queries, shape.tokens).unflatten(1, (indexer.heads, indexer.head_size))
            by_head = leading(weights, shape.tokens)[..., None]
            leading(selected, shape.tokens).fill_(-1)
            for rows, slots in _sequences(batch, cache, shape):
                keys = _read(cache, "index", slots)
                for piece, visible in _causal_pieces(rows, slots, indexer.heads):
                    scores = ((q[piece].float() @ keys.T).relu() * by_head[piece]).sum(1)
                    ranked = scores.where(visible, -math.inf).argsort(descending=True, stable=True)
                    best = ranked[:, : indexer.top_k].sort().values
                    selected[piece, : best.shape[1]] = slots[best].where(
                        visible.gather(1, best), -1
                    )

        return HostCommand(run)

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

        def run(shape: StepShape) -> None:
            chosen = indices("A selected slot", leading(selected, shape.tokens), _slots(cache), -1)
            chosen = chosen[:, (chosen >= 0).any(0)]
            step = max(1, _AT_ONCE // max(1, chosen.shape[1] * spec.head_size))
            attend = _attention(spec, self._float(expansion))
            tensors = (leading(queries, shape.tokens), chosen, leading(out, shape.tokens))
            for q, slots, result in zip(*(each.split(step) for each in tensors), strict=True):
                visible = slots >= 0
                # An unused slot may hold NaN.
                latents, keys = (
                    _read(cache, name, slots.clamp(min=0)).masked_fill_(~visible[..., None], 0)
                    for name in ("latent", "rotary")
                )
                result.copy_(attend(q, latents, keys, visible))

        return HostCommand(run)

    def _float(self, expansion: Tensor) -> Tensor:
        """Every layer widens into the same memory, which spares each step its page faults."""
        if expansion.dtype == torch.float32:
            return expansion
        key = (expansion.shape, expansion.device)
        if key not in self._widened:
            with torch.inference_mode(False):
                self._widened[key] = expansion.float()
        return self._widened[key].copy_(expansion)


def _attention(
    spec: LatentSpec, expansion: Tensor
) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    by_head = expansion.unflatten(0, (spec.heads, -1))
    to_key, to_value = by_head.split([spec.key_size, spec.value_size], 1)

    def attend(q: Tensor, latents: Tensor, keys: Tensor, visible: Tensor) -> Tensor:
        """Latents and keys are [seen, size], or [queries, seen, size] if each has its own."""
        heads = q.float().unflatten(1, (spec.heads, spec.query_size))
        plain, rotated = heads.split([spec.key_size, spec.rotary_size], 2)
        scores = torch.einsum("qhk,hkl->qhl", plain, to_key) @ latents.mT + rotated @ keys.mT
        weights = (scores * spec.scale).where(visible[:, None], -math.inf).softmax(-1)
        return torch.einsum("qhl,hvl->qhv", weights @ latents, to_value).flatten(1)

    return attend


def _sequences(
    batch: AttentionBatch, cache: LayerCache, shape: StepShape
) -> Iterator[tuple[range, Tensor]]:
    """The rows of each sequence that has any, and the slot of each of its positions."""
    blocks, size = cache.planes["latent"].shape[:2]
    for table, start, count, length in sequences(batch, size, shape):
        seen = torch.arange(length, device=table.device)
        slots = indices("A block", table[seen // size], blocks) * size + seen % size
        yield range(start, start + count), slots


def _causal_pieces(rows: range, slots: Tensor, heads: int) -> Iterator[tuple[slice, Tensor]]:
    """A few of a sequence's rows at a time, and which positions each of them sees."""
    seen = torch.arange(len(slots), device=slots.device)
    step = max(1, _AT_ONCE // (heads * len(slots)))
    for first, positions in zip(rows[::step], seen[-len(rows) :].split(step), strict=True):
        yield slice(first, first + len(positions)), seen <= positions[:, None]


def _slots(cache: LayerCache) -> int:
    return math.prod(cache.planes["latent"].shape[:2])


def _places(
    batch: AttentionBatch, cache: LayerCache, rope: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    angles = rope[indices("A position", leading(batch.positions, tokens), len(rope))]
    return angles, indices("A slot", leading(batch.slots, tokens), _slots(cache), -1)


def _rotate(x: Tensor, angles: Tensor, interleaved: bool) -> Tensor:
    """In place."""
    cos, sin = angles.chunk(2, -1)
    low, high = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    low[:], high[:] = low * cos - high * sin, high * cos + low * sin
    return x


def _write(cache: LayerCache, name: str, slots: Tensor, values: Tensor) -> None:
    plane, kept = cache.planes[name], slots >= 0
    limit, size = torch.finfo(plane.dtype).max, plane.shape[1]
    scaled = values / values.new_full((1,), cache.key_scale) if cache.dtype.uses_fp8 else values
    encoded = scaled[kept].clamp(-limit, limit).to(plane.dtype)
    indexable(plane)[slots[kept] // size, slots[kept] % size, 0] = indexable(encoded)


def _read(cache: LayerCache, name: str, slots: Tensor) -> Tensor:
    plane = cache.planes[name]
    size = plane.shape[1]
    values = indexable(plane)[slots // size, slots % size, 0].view(plane.dtype).float()
    return values.mul_(cache.key_scale) if cache.dtype.uses_fp8 else values
