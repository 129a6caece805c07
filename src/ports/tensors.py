"""From the domain's descriptions of tensors to torch's."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..domain.cache.spec import CacheSpec
from ..domain.dtypes import DType, Layout
from .device import Device

if TYPE_CHECKING:
    import torch
    from torch import Tensor


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def torch_dtype(dtype: DType) -> torch.dtype:
    import torch

    found: torch.dtype = getattr(torch, dtype.value)
    return found


def allocate_planes(
    device: Device, spec: CacheSpec, layout: Layout, blocks: int, block_size: int
) -> dict[str, Tensor]:
    """The planes for a `LayerCache`: [blocks, block size, heads, width] whatever the layout."""
    planes = {}
    for plane in spec.planes:
        if layout is Layout.NHD:
            tensor = device.zeros((blocks, block_size, plane.heads, plane.width), plane.dtype)
        else:
            stored = device.zeros((blocks, plane.heads, block_size, plane.width), plane.dtype)
            tensor = stored.transpose(1, 2)
        planes[plane.name] = tensor
    return planes
