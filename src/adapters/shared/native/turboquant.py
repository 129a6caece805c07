"""The tables that the C++ takes beside a packed layer's planes."""

import functools

import attrs
import torch
from torch import Tensor

from ....domain.cache.turboquant import FP8_BITS, PRESETS, key_levels, packed_planes
from ....domain.model.spec import AttentionSpec
from ....ports import LayerCache
from ....ports.ops.turboquant import key_rotation
from ._kernels import PANEL


def with_tables(cache: LayerCache, spec: AttentionSpec) -> LayerCache:
    """The C++ tells the format by the planes' names, so it gets only those of the preset."""
    planes = {plane.name: cache.planes[plane.name] for plane in packed_planes(spec, cache.dtype)}
    bits = PRESETS[cache.dtype].key
    if bits != FP8_BITS:
        rotation = planes["key_rotation"] = _rotation_panels(spec.head_size)
        planes["key_levels"] = rotation.new_tensor(key_levels(bits))
    return attrs.evolve(cache, planes=planes)


@functools.cache
def _rotation_panels(size: int) -> Tensor:
    padded = torch.nn.functional.pad(key_rotation(size), (0, -size % PANEL))
    return padded.reshape(size, -1, PANEL).transpose(0, 1).flatten()
