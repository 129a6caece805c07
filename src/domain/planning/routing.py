"""Which attention backend serves a model: the first in the platform's list that can."""

from collections.abc import Mapping, Sequence

import attrs

from ..checks import one_of
from ..decision import Decision
from ..dtypes import DType, KVDType
from ..errors import HexinferError
from ..model.spec import AttentionKind
from ..platform.declaration import AttentionBackendSpec, DeviceFacts, Platform


@attrs.frozen(kw_only=True)
class AttentionRequest:
    dtype: DType
    kv_dtype: KVDType
    head_size: int
    kind: AttentionKind = AttentionKind.DENSE
    prefix_lm: bool = False
    softcap: bool = False
    sinks: bool = False


def backend_lacks(backend: AttentionBackendSpec, request: AttentionRequest) -> str | None:
    """What the backend lacks for this request, or None if it serves it."""
    if request.kind is not backend.kind:
        return str(request.kind)
    if request.prefix_lm and not backend.prefix_lm:
        return "the prefix-LM mask"
    if request.softcap and not backend.softcap:
        return "soft-capped scores"
    if request.sinks and not backend.sinks:
        return "attention sinks"
    if request.dtype not in backend.dtypes:
        return str(request.dtype)
    if request.kv_dtype not in backend.kv_dtypes:
        return f"a KV cache in {request.kv_dtype}"
    if backend.max_head_size is not None and request.head_size > backend.max_head_size:
        return f"head size {request.head_size}"
    return None


def device_lacks(
    platform: Platform, device: DeviceFacts, request: AttentionRequest
) -> dict[str, str]:
    """What each backend lacks for this request on this device, beyond its declaration."""
    lacks = {}
    if DType.FLOAT32.value in (request.dtype.value, request.kv_dtype.value):
        for backend in platform.backends:
            limit = backend.max_float32_head_size(device)
            if limit is not None and request.head_size > limit:
                lacks[backend.name] = f"head size {request.head_size} in float32 on {device.name}"
    return lacks | dict(device.missing_backends)


def route_attention(
    platform: Platform,
    request: AttentionRequest,
    chosen: str | None = None,
    missing: Mapping[str, str] | None = None,
) -> Decision[AttentionBackendSpec]:
    """`missing` is what some backends lack on the device, as in its `missing_backends`."""
    missing = missing or {}
    backends = {backend.name: backend for backend in platform.backends}
    lacks = {
        name: backend_lacks(backend, request) or missing.get(name)
        for name, backend in backends.items()
    }
    if chosen is not None:
        chosen = one_of(f"--attention-backend on {platform.name}", chosen, backends)
        if lacks[chosen] is None:
            return Decision(backends[chosen], "as requested")
    winner = next((name for name in backends if lacks[name] is None), None)
    if winner is None:
        reasons = "; ".join(f"{name} lacks {what}" for name, what in lacks.items())
        raise HexinferError(
            f"No attention backend on {platform.name} serves this model: {reasons}. "
            + _cure([each for each in platform.backends if each.name not in missing], request)
        )
    ahead = list(backends)[: list(backends).index(winner)]
    # Passing over a backend made for another kind of cache surprises nobody.
    passed_over = [
        name
        for name in backends
        if name == chosen or (name in ahead and _same_family(backends[name], request))
    ]
    warnings = tuple(f"Using {winner}: {name} lacks {lacks[name]}." for name in passed_over)
    return Decision(backends[winner], f"the first on {platform.name} that serves it", warnings)


def _same_family(backend: AttentionBackendSpec, request: AttentionRequest) -> bool:
    return backend.kind is request.kind and any(
        dtype.is_turboquant == request.kv_dtype.is_turboquant for dtype in backend.kv_dtypes
    )


def _cure(backends: Sequence[AttentionBackendSpec], request: AttentionRequest) -> str:
    def served(changed: AttentionRequest) -> bool:
        return any(backend_lacks(backend, changed) is None for backend in backends)

    # These pass every device's own gate, so following the advice works.
    anywhere = (KVDType.FLOAT16, KVDType.FLOAT32, KVDType.INT8_PER_TOKEN_HEAD)
    for dtype in (request.dtype, DType.FLOAT16, DType.FLOAT32):
        for kv_dtype in (KVDType(dtype.value), *anywhere):
            if served(attrs.evolve(request, dtype=dtype, kv_dtype=kv_dtype)):
                dtype_flag = "" if dtype is request.dtype else f"--dtype {dtype} "
                return f"Run with {dtype_flag}--kv-cache-dtype {kv_dtype}."
    if request.prefix_lm and served(attrs.evolve(request, prefix_lm=False)):
        return "Run without --enable-prompt-embeds."
    return "Choose another --device."
