"""Paged attention in torch, over any cache that can be written and read by slot."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...domain.dtypes import KVDType
from ...domain.model.spec import AttentionSpec
from ...ports import (
    AttentionBatch,
    Command,
    InputQuantization,
    LayerCache,
    Norm,
    StepShape,
    check_attend,
    check_store,
)
from .command import HostCommand, indexable, indices, leading, rms_norm, sequences, softcap
from .int8 import quantize

Places = tuple[Tensor, Tensor]
# Queries are taken so many scores at a time, which bounds the temporary matrix.
_SCORES = 1 << 22


class ReferenceAttention:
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
        return bind_store(qkv, spec, batch, cache, rope, query_norm, key_norm, write_dense)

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
        return bind_attend(queries, spec, batch, cache, out, read_dense, sinks)


def bind_store(
    qkv: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    rope: Tensor,
    query_norm: Norm | None,
    key_norm: Norm | None,
    write: Callable[[LayerCache, str, float, Places, Tensor], None],
) -> Command:
    blocks, block_size = next(iter(cache.planes.values())).shape[:2]

    def run(shape: StepShape) -> None:
        heads = leading(qkv, shape.tokens).unflatten(1, (-1, spec.head_size))
        q, k, v = heads.split([spec.heads, spec.kv_heads, spec.kv_heads], 1)
        angles = rope[indices("A position", leading(batch.positions, shape.tokens), len(rope))]
        slots = indices("A slot", leading(batch.slots, shape.tokens), blocks * block_size, -1)
        q.copy_(_rotate(rms_norm(q.float(), query_norm), angles))
        keys = _rotate(rms_norm(k.float(), key_norm), angles)
        stored = slots >= 0
        places = (slots[stored] // block_size, slots[stored] % block_size)
        write(cache, "key", cache.key_scale, places, keys[stored])
        write(cache, "value", cache.value_scale, places, v[stored].float())

    return HostCommand(run)


def bind_attend(
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    out: Tensor,
    read: Callable[[LayerCache, str, float, Places], Tensor],
    sinks: Tensor | None = None,
) -> Command:
    blocks, block_size = next(iter(cache.planes.values())).shape[:2]

    def run(shape: StepShape) -> None:
        rows_in, rows_out = leading(queries, shape.tokens), leading(out, shape.tokens)
        for table, start, count, length in sequences(batch, block_size, shape):
            first = max(0, length - count + 1 - (spec.window or length))
            seen = torch.arange(first, length, device=queries.device)
            places = (indices("A block", table[seen // block_size], blocks), seen % block_size)
            keys = read(cache, "key", cache.key_scale, places)
            values = read(cache, "value", cache.value_scale, places)
            step = max(1, _SCORES // (spec.heads * len(seen)))
            rows = slice(start, start + count)
            reach = own = seen[-count:]
            if batch.horizons is not None:
                reach = own.maximum(leading(batch.horizons, shape.tokens)[rows])
            pieces = (each.split(step) for each in (rows_in[rows], own, reach, rows_out[rows]))
            for q, positions, horizons, result in zip(*pieces, strict=True):
                hidden = seen > horizons[:, None]
                hidden |= positions[:, None] - seen >= (spec.window or length)
                result.copy_(_attend(q.float(), keys, values, hidden, spec, sinks))

    return HostCommand(run)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    cos, sin = angles[:, None].chunk(2, -1)
    low, high = heads.chunk(2, -1)
    return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


def _attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    hidden: Tensor,
    spec: AttentionSpec,
    sinks: Tensor | None,
) -> Tensor:
    grouped = q.unflatten(1, (spec.kv_heads, -1, spec.head_size))
    scores = softcap(torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale, spec.softcap)
    scores = scores.masked_fill(hidden, -math.inf)
    if sinks is not None:
        scores = torch.cat(
            (scores, sinks.view(spec.kv_heads, -1, 1, 1).expand_as(scores[..., :1])), -1
        )
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1)


def write_dense(cache: LayerCache, name: str, scale: float, places: Places, heads: Tensor) -> None:
    plane = cache.planes[name]
    if cache.dtype is KVDType.INT8_PER_TOKEN_HEAD:
        whole, scales, _ = quantize(heads.flatten(0, 1), InputQuantization())
        cache.planes[f"{name}_scale"][places] = scales.view(*heads.shape[:2], 1)
        encoded = whole.view(heads.shape).to(plane.dtype)
    else:
        limit = torch.finfo(plane.dtype).max
        scaled = heads / heads.new_full((1,), scale) if cache.dtype.uses_fp8 else heads
        encoded = scaled.clamp(-limit, limit).to(plane.dtype)
    indexable(plane)[places] = indexable(encoded)


def read_dense(cache: LayerCache, name: str, scale: float, places: Places) -> Tensor:
    plane = cache.planes[name]
    heads = indexable(plane)[places].view(plane.dtype).float()
    if cache.dtype is KVDType.INT8_PER_TOKEN_HEAD:
        return heads * cache.planes[f"{name}_scale"][places]
    return heads * scale if cache.dtype.uses_fp8 else heads
