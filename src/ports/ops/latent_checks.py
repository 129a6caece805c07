"""The checks that binding latent attention or experts owes its caller."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from ...domain.dtypes import MODEL_DTYPES, DType
from ...domain.errors import HexinferError
from ...domain.model.experts import ExpertsSpec
from ...domain.model.latent import IndexerSpec, LatentSpec, latent_planes
from ..tensors import dtype_name
from .attention import AttentionBatch, LayerCache
from .checks import check_batch, check_tensor, check_weights
from .experts import Expert, Router
from .latent import LayerNorm
from .linear import InputQuantization, Norm, Weight

if TYPE_CHECKING:
    from torch import Tensor

_INT = (DType.INT32,)
_FLOAT = (DType.FLOAT32,)


def check_latent_store(
    queries: Tensor,
    compressed: Tensor,
    spec: LatentSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    rope: Tensor,
    norm: Norm,
) -> None:
    _check_cache(spec, cache)
    _check_causal_batch(batch)
    check_tensor("queries", queries, (None, spec.heads * spec.query_size), MODEL_DTYPES)
    check_tensor("compressed", compressed, (None, spec.head_size), MODEL_DTYPES)
    check_tensor("rope", rope, (None, spec.rotary_size), _FLOAT)
    check_tensor("norm's weight", norm.weight, (spec.latent_size,), _FLOAT)


def check_latent_attend(
    queries: Tensor,
    spec: LatentSpec,
    seen: AttentionBatch | Tensor,
    cache: LayerCache,
    out: Tensor,
    expansion: Tensor,
) -> None:
    """`seen` is the batch, or the selected slots."""
    _check_cache(spec, cache)
    if isinstance(seen, AttentionBatch):
        _check_causal_batch(seen)
    else:
        check_tensor("selected", seen, (None, _indexer(spec).top_k), _INT)
    check_tensor("queries", queries, (None, spec.heads * spec.query_size), MODEL_DTYPES)
    check_tensor("out", out, (None, spec.heads * spec.value_size), MODEL_DTYPES)
    check_tensor("expansion", expansion, spec.expansion_shape, MODEL_DTYPES)


def check_index_store(
    queries: Tensor,
    keys: Tensor,
    spec: LatentSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    rope: Tensor,
    norm: LayerNorm,
) -> IndexerSpec:
    indexer = _check_index(queries, spec, batch, cache)
    check_tensor("keys", keys, (None, indexer.head_size), MODEL_DTYPES)
    check_tensor("rope", rope, (None, spec.rotary_size), _FLOAT)
    check_tensor("norm's weight", norm.weight, (indexer.head_size,), _FLOAT)
    check_tensor("norm's bias", norm.bias, (indexer.head_size,), _FLOAT)
    return indexer


def check_select(
    queries: Tensor,
    weights: Tensor,
    spec: LatentSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    selected: Tensor,
) -> IndexerSpec:
    indexer = _check_index(queries, spec, batch, cache)
    check_tensor("weights", weights, (None, indexer.heads), MODEL_DTYPES)
    check_tensor("selected", selected, (None, indexer.top_k), _INT)
    return indexer


def checked_experts(
    spec: ExpertsSpec, router: Router, experts: Iterable[Expert]
) -> Iterator[Expert]:
    """Yields each once it has passed. Run it to its end, where it checks their number."""
    check_tensor("The router's weight", router.weight, (spec.count, spec.width), _FLOAT)
    if router.bias is not None:
        check_tensor("The router's bias", router.bias, (spec.count,), _FLOAT)
    given = () if router.logit_bias is None else (router.logit_bias,)
    _check_biases("The router", spec, given, (spec.count,))
    for name, size in (("gains", spec.width), ("scales", spec.count)):
        if ((tensor := getattr(router, name)) is not None) != spec.scaled_router:
            raise HexinferError(f"The router must have {name} just when the experts have GELU.")
        if spec.scaled_router:
            check_tensor(f"The router's {name}", tensor, (size,), _FLOAT)
    dtypes: tuple[DType, ...] = MODEL_DTYPES
    count, held, wide = 0, len(spec.held), (spec.inner, spec.width)
    for count, expert in enumerate(experts, start=1):
        if count > held:
            break
        if (expert.gate is None) != spec.relu2:
            raise HexinferError("An expert must have a gate just when it has no squared ReLU.")
        for name, shape in {"gate": wide, "up": wide, "down": wide[::-1]}.items():
            layer = getattr(expert, name)
            if isinstance(layer, Weight):
                codes = DType.UINT8 if layer.groups else DType.INT8
                check_tensor(f"An expert's {name}", layer.values, shape, (codes,))
                check_weights([layer])
                if layer.inputs != InputQuantization():
                    raise HexinferError("An expert's int8 inputs must be dynamic and symmetric.")
            elif layer is not None:
                check_tensor(f"An expert's {name}", layer, shape, dtypes)
                dtypes = (DType(dtype_name(layer)),)
        _check_biases("An expert", spec, expert.biases, (spec.inner, spec.inner, spec.width))
        yield expert
    if count != held:
        found = count if count < held else "more"
        raise HexinferError(f"The spec has {held} experts, and {found} were given.")


def check_experts(x: Tensor, spec: ExpertsSpec, out: Tensor, norm: Norm | None) -> None:
    check_tensor("x", x, (None, spec.width), MODEL_DTYPES)
    check_tensor("out", out, (None, spec.width), MODEL_DTYPES)
    if norm is not None:
        check_tensor("norm's weight", norm.weight, (spec.width,), _FLOAT)


def _check_biases(
    owner: str, spec: ExpertsSpec, biases: Sequence[Tensor], sizes: Sequence[int]
) -> None:
    if len(biases) != (len(sizes) if spec.biased else 0):
        raise HexinferError(
            f"{owner} must have a bias for each layer just when the gate is clamped."
        )
    for bias, size in zip(biases, sizes, strict=False):
        check_tensor(f"{owner}'s bias", bias, (size,), _FLOAT)


def _indexer(spec: LatentSpec) -> IndexerSpec:
    indexer = spec.indexer
    if not indexer or min(indexer.heads, indexer.top_k) < 1 or indexer.head_size < spec.rotary_size:
        raise HexinferError(f"Sparse MLA needs an indexer with heads of the rotary size: {spec}.")
    return indexer


def _check_index(
    queries: Tensor, spec: LatentSpec, batch: AttentionBatch, cache: LayerCache
) -> IndexerSpec:
    indexer = _indexer(spec)
    _check_cache(spec, cache)
    _check_causal_batch(batch)
    check_tensor("queries", queries, (None, indexer.heads * indexer.head_size), MODEL_DTYPES)
    return indexer


def _check_causal_batch(batch: AttentionBatch) -> None:
    if batch.horizons is not None:
        raise HexinferError("Latent attention is causal, and takes no horizons.")
    check_batch(batch)


def _check_cache(spec: LatentSpec, cache: LayerCache) -> None:
    sizes = (spec.heads, spec.latent_size, spec.rotary_size, spec.key_size, spec.value_size)
    if min(sizes) < 1 or spec.rotary_size % 2:
        raise HexinferError(f"Each size must be positive, and the rotary size even: {spec}.")
    blocks: tuple[int | None, ...] = (None, None)
    for plane in latent_planes(spec, cache.dtype):
        if plane.name not in cache.planes:
            raise HexinferError(f"This latent cache needs a {plane.name} plane.")
        tensor = cache.planes[plane.name]
        check_tensor(f"The {plane.name} plane", tensor, (*blocks, 1, plane.width), (plane.dtype,))
        blocks = tuple(tensor.shape[:2])
    if not 0 < cache.key_scale < math.inf:
        raise HexinferError(f"key_scale must be positive and finite, not {cache.key_scale}.")
