"""A latent cache and its sizes, in the form that the kernels take them."""

from typing import NamedTuple

import attrs
import torch
import triton.language as tl
from torch import Tensor

from .....domain.model.latent import LatentSpec
from .....ports import LayerCache
from ..arguments import Matrix
from ..launch import power_of_two
from ..tuning import SMALLEST_TILE


@attrs.frozen(kw_only=True)
class Sizes:
    """What the kernels are compiled for. A `width` is a size rounded up to a power of two."""

    heads: int
    latent_size: int
    latent_width: int
    rotary_size: int
    rotary_width: int
    key_size: int
    interleaved: bool
    block_size: int
    fp8: bool
    largest: float
    split_rows: int = 0
    """The most rows of a sequence whose keys are split."""


class Plane(NamedTuple):
    data: Tensor
    block_stride: object
    token_stride: object


class Given(NamedTuple):
    absorbed: Tensor
    queries: Matrix
    score_scale: float
    """From a product to a score in base 2."""
    value_scale: float


def width_of(size: int) -> int:
    return power_of_two(max(size, SMALLEST_TILE))


def sizes_of(spec: LatentSpec, cache: LayerCache) -> Sizes:
    stored = cache.planes["latent"]
    return Sizes(
        heads=spec.heads,
        latent_size=spec.latent_size,
        latent_width=width_of(spec.latent_size),
        rotary_size=spec.rotary_size,
        rotary_width=width_of(spec.rotary_size),
        key_size=spec.key_size,
        interleaved=spec.interleaved,
        block_size=stored.shape[1],
        fp8=cache.dtype.uses_fp8,
        largest=torch.finfo(stored.dtype).max,
    )


def plane(cache: LayerCache, name: str) -> Plane:
    stored = cache.planes[name]
    return Plane(stored, *map(tl.constexpr, stored.stride()[:2]))


def cache_arguments(cache: LayerCache) -> dict[str, object]:
    planes = {"latents": plane(cache, "latent"), "rotaries": plane(cache, "rotary")}
    return {**planes, "blocks": len(cache.planes["latent"])}


def value_scale(cache: LayerCache) -> float:
    return float(cache.key_scale) if cache.dtype.uses_fp8 else 1.0
