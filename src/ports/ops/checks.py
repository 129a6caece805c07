"""The checks that a `bind` owes its caller, for any adapter to use."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.cache.spec import CachePlane, dense_planes
from ...domain.cache.turboquant import HEAD_SIZE_UNIT, TURBOQUANT_BACKEND, packed_planes
from ...domain.dtypes import DENSE_KV_DTYPES, MODEL_DTYPES, DType, Layout
from ...domain.errors import HexinferError
from ...domain.model.quantization.schemes import MAX_INT8_INPUTS
from ...domain.model.spec import AttentionSpec
from ...domain.planning.routing import AttentionRequest, backend_lacks
from ...domain.platform.declaration import AttentionBackendSpec
from ..tensors import dtype_name
from .attention import AttentionBatch, LayerCache
from .groups import Groups
from .linear import Norm, PackedWeight, Weight
from .sample import SampleResults, SampleSettings

if TYPE_CHECKING:
    from torch import Tensor

FOREIGN_WEIGHT = "This weight was packed by another op. Pack it with the one you bind."

_INT = (DType.INT32,)
_FLOAT = (DType.FLOAT32,)
_FLOAT_SETTINGS = ("temperature", "top_p", "min_p", "uniform", "edit_penalties", "edit_biases")


def check_tensor(
    name: str, tensor: Tensor, shape: Sequence[int | None], dtypes: Collection[DType]
) -> None:
    """`None` in `shape` allows any size. The last dimension must be dense."""
    if len(shape) != tensor.dim() or any(
        want not in (None, has) for want, has in zip(shape, tensor.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise HexinferError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}.")
    if dtype_name(tensor) not in dtypes:
        raise HexinferError(f"{name} must be {' or '.join(dtypes)}, not {dtype_name(tensor)}.")
    if tensor.shape[-1] > 1 and tensor.stride(-1) != 1:
        raise HexinferError(f"{name} must be dense along its last dimension; copy it first.")


def check_apart(name: str, tensor: Tensor, out: Tensor) -> None:
    if tensor.data_ptr() == out.data_ptr():
        raise HexinferError(f"{name} and out must be different tensors.")


def check_rows(x: Tensor, out: Tensor, residual: Tensor | None) -> None:
    """For an op that keeps a row's width."""
    check_tensor("out", out, (None, None), MODEL_DTYPES)
    for name, tensor in (("x", x), ("residual", residual)):
        if tensor is not None:
            check_tensor(name, tensor, (None, out.shape[1]), MODEL_DTYPES)


def check_weights(parts: Sequence[Weight], *, gated: bool = False) -> None:
    if not parts:
        raise HexinferError("A linear op needs at least one weight.")
    check_tensor(
        "A weight", parts[0].values, (None, None), (*MODEL_DTYPES, DType.INT8, DType.UINT8)
    )
    outputs, inputs = parts[0].values.shape
    for part in parts:
        dtypes = MODEL_DTYPES if part.scale is None or part.quantize else (DType.INT8,)
        name = "A weight with no scale" if part.scale is None else "A weight with a scale"
        if part.groups:
            name, dtypes = "A weight with groups", (DType.UINT8,)
        check_tensor(name, part.values, (outputs if gated else None, inputs), dtypes)
        for label, vector in (("A bias", part.bias), ("A weight scale", part.scale)):
            if vector is not None:
                check_tensor(label, vector, (len(part.values),), _FLOAT)
        if part.values.numel() == 0:
            raise HexinferError("A weight must not be empty.")
        if part.groups:
            _check_groups(part.groups, part.values)
        if (part.quantize or part.scale is not None) and inputs > MAX_INT8_INPUTS:
            raise HexinferError(f"An int8 layer has at most {MAX_INT8_INPUTS} inputs: {inputs}.")
        check_positive("An input scale", 1.0 if part.inputs.scale is None else part.inputs.scale)
        if not -128 <= part.inputs.zero_point <= 127:
            raise HexinferError(f"A zero point must fit int8, not {part.inputs.zero_point}.")


def _check_groups(groups: Groups, codes: Tensor) -> None:
    form, (outputs, inputs) = groups.format, codes.shape
    blocks, count = (outputs, -(-inputs // form.block)), (outputs, -(-inputs // form.group))
    for name, shape, dtype in (
        ("scales", blocks, form.scales),
        ("minimums", blocks, form.has_minimums and form.scales),
        ("subscales", count, form.subscales and DType.UINT8),
        ("subminimums", count, form.has_subminimums and DType.UINT8),
    ):
        tensor = getattr(groups, name)
        if (tensor is None) == bool(dtype):
            raise HexinferError(f"This format {'needs' if dtype else 'has no'} {name}: {form}.")
        if dtype:
            check_tensor(f"A weight's {name}", tensor, shape, (dtype,))
    if form.bits < 8 and int(codes.max()) >> form.bits:
        raise HexinferError(f"A code does not fit in {form.bits} bits.")
    if groups.order is not None:
        check_tensor("A weight's order", groups.order, (inputs,), _INT)
        if sorted(groups.order.tolist()) != list(range(inputs)):
            raise HexinferError("A weight's order must name each input once.")


def check_embed(tokens: Tensor, table: Tensor | PackedWeight, out: Tensor) -> None:
    check_tensor("tokens", tokens, (None,), _INT)
    if isinstance(table, PackedWeight):
        width = table.inputs
    else:
        check_tensor("table", table, (None, None), MODEL_DTYPES)
        width = table.shape[1]
    check_tensor("out", out, (None, width), MODEL_DTYPES)


def check_linear(
    x: Tensor,
    weight: PackedWeight,
    out: Tensor,
    norm: Norm | None = None,
    residual: Tensor | None = None,
    rows: Tensor | None = None,
) -> None:
    """For gated linear too."""
    check_tensor("x", x, (None, weight.inputs), MODEL_DTYPES)
    check_tensor("out", out, (None, weight.outputs), MODEL_DTYPES)
    check_norm("norm", norm, weight.inputs)
    if residual is not None:
        check_tensor("residual", residual, (None, weight.outputs), MODEL_DTYPES)
    if rows is not None:
        check_tensor("rows", rows, (None,), _INT)
    check_apart("x", x, out)


def check_store(
    qkv: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    rope: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
) -> None:
    """For a backend with the dense cache format."""
    _check_attention(spec, batch, cache, _dense_planes(spec, cache))
    _check_qkv(qkv, spec, rope, query_norm, key_norm)


def check_attend(
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    out: Tensor,
    *,
    prefix_lm: bool = False,
    sinks: Tensor | None = None,
) -> None:
    """For a backend with the dense cache format. Only one with `prefix_lm` takes horizons."""
    _check_attention(spec, batch, cache, _dense_planes(spec, cache))
    _check_queries(queries, spec, batch, out, prefix_lm, sinks)


def check_packed_store(
    qkv: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    rope: Tensor,
    query_norm: Norm | None = None,
    key_norm: Norm | None = None,
) -> None:
    """For a layer that TurboQuant packs."""
    _check_attention(spec, batch, cache, _packed_planes(spec, cache))
    _check_qkv(qkv, spec, rope, query_norm, key_norm)
    check_declared(TURBOQUANT_BACKEND, qkv, spec, cache)


def check_packed_attend(
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    out: Tensor,
    sinks: Tensor | None = None,
) -> None:
    """For a layer that TurboQuant packs."""
    _check_attention(spec, batch, cache, _packed_planes(spec, cache))
    _check_queries(queries, spec, batch, out, prefix_lm=False, sinks=sinks)
    check_declared(TURBOQUANT_BACKEND, queries, spec, cache)


def check_declared(
    backend: AttentionBackendSpec, queries: Tensor, spec: AttentionSpec, cache: LayerCache
) -> None:
    """Refuses what a backend does not declare. Call it after `check_store` or `check_attend`."""
    check_tensor("queries", queries, (None, None), backend.dtypes)
    request = AttentionRequest(
        dtype=DType(dtype_name(queries)),
        kv_dtype=cache.dtype,
        head_size=spec.head_size,
        kind=backend.kind,
        softcap=spec.softcap is not None,
        sinks=spec.sinks,
    )
    if lacks := backend_lacks(backend, request):
        raise HexinferError(f"The {backend.name} backend lacks {lacks}.")
    for plane in cache.planes.values():
        layout = Layout.NHD if plane.stride(1) > plane.stride(2) else Layout.HND
        # With one head, or one token a block, the two layouts are the same.
        if layout not in backend.layouts and min(plane.shape[1:3]) > 1:
            raise HexinferError(f"The {backend.name} backend lacks the {layout} layout.")


def check_sample(
    logits: Tensor, settings: SampleSettings, results: SampleResults, vocabulary: int
) -> None:
    check_tensor("logits", logits, (None, None), _FLOAT)
    rows, width = logits.shape
    if not 0 < vocabulary <= width:
        raise HexinferError(f"vocabulary must be from 1 to {width}, not {vocabulary}.")
    edits = (len(settings.edit_tokens),)
    listed = (rows, results.top_tokens.shape[-1])
    shapes = {
        "edit_tokens": edits,
        "edit_penalties": edits,
        "edit_biases": edits,
        "masks": (rows, -(-width // 32)),
        "top_tokens": listed,
        "top_logprobs": listed,
    }
    for group, floats in ((settings, _FLOAT_SETTINGS), (results, ("logprobs", "top_logprobs"))):
        for name, tensor in attrs.asdict(group, recurse=False).items():
            check_tensor(
                name, tensor, shapes.get(name, (rows,)), _FLOAT if name in floats else _INT
            )


def check_batch(batch: AttentionBatch) -> None:
    for name, tensor in batch.tensors().items():
        check_tensor(name, tensor, (None, None) if name == "block_tables" else (None,), _INT)


def _dense_planes(spec: AttentionSpec, cache: LayerCache) -> Sequence[CachePlane]:
    if cache.dtype not in DENSE_KV_DTYPES:
        raise HexinferError(f"This backend has no {cache.dtype} cache.")
    return dense_planes(spec, cache.dtype)


def _packed_planes(spec: AttentionSpec, cache: LayerCache) -> Sequence[CachePlane]:
    if not cache.dtype.is_turboquant:
        raise HexinferError(f"This backend has no {cache.dtype} cache.")
    if spec.head_size % HEAD_SIZE_UNIT:
        raise HexinferError(f"The head size must be a multiple of {HEAD_SIZE_UNIT}: {spec}.")
    return packed_planes(spec, cache.dtype)


def _check_qkv(
    qkv: Tensor, spec: AttentionSpec, rope: Tensor, query_norm: Norm | None, key_norm: Norm | None
) -> None:
    width = (spec.heads + 2 * spec.kv_heads) * spec.head_size
    check_tensor("qkv", qkv, (None, width), MODEL_DTYPES)
    check_tensor("rope", rope, (None, spec.head_size), _FLOAT)
    check_norm("query_norm", query_norm, spec.head_size)
    check_norm("key_norm", key_norm, spec.head_size)


def _check_queries(
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    out: Tensor,
    prefix_lm: bool,
    sinks: Tensor | None,
) -> None:
    if spec.sinks != (sinks is not None):
        raise HexinferError(f"Pass attention sinks just when the spec has them: {spec}.")
    if sinks is not None:
        check_tensor("sinks", sinks, (spec.heads,), _FLOAT)
    if batch.horizons is not None and not prefix_lm:
        raise HexinferError("This backend lacks the prefix-LM mask. Pass no horizons.")
    check_tensor("queries", queries, (None, spec.heads * spec.head_size), MODEL_DTYPES)
    check_tensor("out", out, (None, spec.heads * spec.head_size), MODEL_DTYPES)


def _check_attention(
    spec: AttentionSpec, batch: AttentionBatch, cache: LayerCache, planes: Sequence[CachePlane]
) -> None:
    sizes = (spec.heads, spec.kv_heads, spec.head_size, 1 if spec.window is None else spec.window)
    if min(sizes) < 1 or spec.heads % spec.kv_heads or spec.head_size % 2:
        raise HexinferError(f"KV heads must divide the heads, and the head size be even: {spec}.")
    check_batch(batch)
    blocks: tuple[int | None, ...] = (None, None)
    for plane in planes:
        if plane.name not in cache.planes:
            raise HexinferError(f"A {cache.dtype} cache needs a {plane.name} plane.")
        tensor = cache.planes[plane.name]
        shape = (*blocks, plane.heads, plane.width)
        check_tensor(f"The {plane.name} plane", tensor, shape, (plane.dtype,))
        blocks = tuple(tensor.shape[:2])
    if spec.softcap is not None:
        check_positive("softcap", spec.softcap)
    check_positive("key_scale", cache.key_scale)
    check_positive("value_scale", cache.value_scale)


def check_norm(name: str, norm: Norm | None, width: int) -> None:
    if norm is not None:
        check_tensor(f"{name}'s weight", norm.weight, (width,), _FLOAT)


def check_positive(name: str, scale: float) -> None:
    if not 0 < scale < math.inf:
        raise HexinferError(f"{name} must be positive and finite, not {scale}.")
