"""Which number formats a device may use. Planning and kernels both ask this one rule."""

from ..cache.turboquant import HEAD_SIZE_UNIT, UNCOMPRESSED_LAYERS, packed_layers
from ..decision import Decision
from ..dtypes import DType, KVDType
from ..errors import HexinferError
from ..model.spec import AttentionKind, ModelSpec
from ..platform.declaration import DeviceFacts

_BFLOAT16_CAPABILITY = (8, 0)
_FP8_CAPABILITY = (8, 9)


def kv_dtype_refusal(dtype: KVDType, device: DeviceFacts) -> str | None:
    """Why the device cannot hold such a cache, or None if it is up to its backends."""
    if dtype.uses_fp8:
        needed = _FP8_CAPABILITY
    elif dtype is KVDType.BFLOAT16:
        needed = _BFLOAT16_CAPABILITY
    else:
        return None
    shortfall = _shortfall(device, needed)
    if shortfall is None:
        return None
    instead = KVDType.FLOAT16 if _shortfall(device, _BFLOAT16_CAPABILITY) else KVDType.BFLOAT16
    return f"A KV cache in {dtype} {shortfall}. Run with --kv-cache-dtype {instead}."


def choose_dtype(
    requested: str, model: ModelSpec, device: DeviceFacts, *, float32_activations: bool
) -> Decision[DType]:
    dtype = model.dtype if requested == "auto" else DType(requested)
    if dtype is DType.FLOAT16 and model.overflows_float16 and not float32_activations:
        wider = DType.FLOAT32 if _shortfall(device, _BFLOAT16_CAPABILITY) else DType.BFLOAT16
        cause = f"{model.architecture}'s activations overflow float16"
        if requested != "auto":
            raise HexinferError(f"{cause}. Run with --dtype {wider}.")
        return Decision(wider, cause, (f"The float16 checkpoint runs in {wider}: {cause}.",))
    shortfall = _shortfall(device, _BFLOAT16_CAPABILITY) if dtype is DType.BFLOAT16 else None
    if shortfall is None:
        return Decision(dtype, "the checkpoint's dtype" if requested == "auto" else "as requested")
    instead = DType.FLOAT32 if model.overflows_float16 else DType.FLOAT16
    if requested != "auto":
        raise HexinferError(f"bfloat16 {shortfall}. Run with --dtype {instead}.")
    warning = f"The bfloat16 checkpoint runs in {instead}: bfloat16 {shortfall}."
    return Decision(instead, "the device has no bfloat16", (warning,))


def choose_kv_dtype(
    requested: str, model: ModelSpec, dtype: DType, device: DeviceFacts
) -> Decision[KVDType]:
    if requested != "auto":
        decision = Decision(KVDType(requested), "as requested")
    elif model.fp8_cache:
        decision = Decision(KVDType.FP8_E4M3, "the checkpoint declares an fp8 KV scheme")
    else:
        decision = Decision(KVDType(dtype.value), "the model's dtype")
    if refusal := kv_dtype_refusal(decision.value, device):
        raise HexinferError(refusal)
    if decision.value.is_turboquant and model.kind is AttentionKind.DENSE:
        return Decision(decision.value, decision.reason, _turboquant_notes(decision.value, model))
    return decision


def _turboquant_notes(preset: KVDType, model: ModelSpec) -> tuple[str, ...]:
    cure = f"Run with --kv-cache-dtype {KVDType.INT8_PER_TOKEN_HEAD}"
    layers = packed_layers(model)
    for size in (model.attention[layer].head_size for layer in layers):
        if size % HEAD_SIZE_UNIT:
            raise HexinferError(
                f"{preset} needs a head size that is a multiple of {HEAD_SIZE_UNIT}, and this "
                f"model's is {size}. {cure}."
            )
    if layers:
        return ()
    return (
        f"{preset} saves nothing here: it leaves the first and last {UNCOMPRESSED_LAYERS} layers "
        f"uncompressed, and the model has {len(model.attention)}. {cure} for a smaller cache.",
    )


def _shortfall(device: DeviceFacts, needed: tuple[int, int]) -> str | None:
    has = device.cuda_capability
    if has is None or has >= needed:
        return None
    return (
        f"needs compute capability {needed[0]}.{needed[1]}, and {device.name} has {has[0]}.{has[1]}"
    )
