"""Allocates the KV cache, so that a block's number means the same memory in every group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ...domain.cache.groups import plane_bytes
from ...domain.dtypes import DType, Layout
from ...domain.planning.plan import Plan
from ...ports import Device, allocate_planes
from ...ports.tensors import torch_dtype

if TYPE_CHECKING:
    from torch import Tensor


class Cache(NamedTuple):
    planes: Sequence[dict[str, Tensor]]
    """By layer."""
    pool: Tensor | None
    """For a model with state: the same memory as float32 [blocks, floats]."""


def allocate_cache(device: Device, plan: Plan, blocks: int) -> Cache:
    cache, pool = plan.cache_groups, None
    blocks += cache.has_windows  # the blank block
    if cache.interleaved:
        memory = device.zeros((blocks, cache.block_bytes), DType.UINT8)
        planes = _interleaved(memory, plan)
        pool = memory.view(torch_dtype(DType.FLOAT32)) if cache.slot else None
    else:
        planes = _dense(device, plan, blocks)
    return Cache([planes[layer] for layer in range(len(planes))], pool)


def _dense(device: Device, plan: Plan, blocks: int) -> dict[int, dict[str, Tensor]]:
    """The first layers of all groups have the same tensors, and so do the second, and so on."""
    groups = plan.cache_groups.groups
    shared = [
        allocate_planes(
            device, plan.cache_specs[layer], plan.kv_cache_layout, blocks, plan.block_size
        )
        for layer in max(groups, key=len)
    ]
    return {layer: shared[place] for group in groups for place, layer in enumerate(group)}


def _interleaved(memory: Tensor, plan: Plan) -> dict[int, dict[str, Tensor]]:
    """A block is one run of bytes, which each group divides among its planes in its own way."""
    cache, size = plan.cache_groups, plan.block_size
    planes: dict[int, dict[str, Tensor]] = {}
    for group in cache.groups:
        start = 0
        for layer in group:
            planes[layer] = {}
            for plane in plan.cache_specs[layer].planes:
                stored = memory[:, start : start + size * plane.bytes_per_token]
                stored = stored.view(torch_dtype(plane.dtype))
                if plan.kv_cache_layout is Layout.NHD:
                    stored = stored.unflatten(1, (size, plane.heads, plane.width))
                else:
                    stored = stored.unflatten(1, (plane.heads, size, plane.width)).transpose(1, 2)
                planes[layer][plane.name] = stored
                start += plane_bytes(plane, size, interleaved=True)
    return planes
