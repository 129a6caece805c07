"""A vision encoder's part in the plan: its layers' schemes, and its memory."""

import attrs

from ..decision import Decision
from ..dtypes import DType
from ..errors import HexinferError
from ..model.quantization.schemes import W8A8, GroupedAtLoad, Quantization, Scheme, stores_floats
from ..model.spec import ModelSpec
from ..model.vision import VisionSpec
from ..platform.declaration import DeviceFacts, LinearBackendSpec, Platform
from ..units import format_bytes
from .choices import choose_attention
from .footprint import StepLimits, linear_bytes
from .kv_dtype import choose_kv_dtype
from .options import EngineOptions

_FLOAT = DType.FLOAT32.size


def vision_quantization(vision: VisionSpec, quantization: Quantization) -> Quantization:
    named = attrs.evolve(quantization, renames=vision.renames)
    layers: dict[str, Scheme] = {}
    for layer in (*vision.tower, *vision.projector):
        scheme = named.scheme(layer.name)
        # An encoder is bound by arithmetic, so 4 bits would cost accuracy and gain no speed.
        if isinstance(scheme, GroupedAtLoad) and not scheme.format.fp8:
            scheme = W8A8(at_load=True)
        if scheme and not (stores_floats(scheme) and layer in vision.projector):
            layers[layer.name] = scheme
    return Quantization(name=quantization.name, layers=layers)


def vision_weight_bytes(
    vision: VisionSpec, dtype: DType, quantization: Quantization, linear: LinearBackendSpec
) -> int:
    schemes = vision_quantization(vision, quantization)
    stored = DType.FLOAT32 if linear.widens_floats else dtype
    layers = sum(linear_bytes(layer, stored, schemes) for layer in vision.linears)
    return layers + vision.float32_parameters * _FLOAT


def vision_working_bytes(
    model: ModelSpec, platform: Platform, options: EngineOptions, limits: StepLimits, dtype: DType
) -> int:
    """The encoder's buffers, a step's rope rows, and on a host the encoder cache."""
    if (vision := model.vision) is None:
        return 0
    scratch = vision.max_patches * max(layer.inputs for layer in vision.tower) * _FLOAT
    # Each value of a step's rope table is gathered by an int64 index.
    rope = 3 * limits.tokens * model.position_width * _FLOAT if vision.rope_axes else 0
    on_host = options.encoder_cache_bytes + vision.position_parameters * _FLOAT
    return vision.activations * dtype.size + scratch + rope + on_host * platform.host_memory


def choose_images(
    model: ModelSpec, platform: Platform, device: DeviceFacts, options: EngineOptions, dtype: DType
) -> tuple[ModelSpec, dict[str, Decision[str]]]:
    """The model as it will run, and any decision. Where its images cannot run, its text does."""
    if model.vision is None:
        return model, {}
    text_only = attrs.evolve(model, vision=None, prefix_lm=False)
    if not options.max_images:
        return text_only, {}
    kv_dtype = choose_kv_dtype(options.kv_cache_dtype, model, dtype, device).value
    try:
        choose_attention(model, platform, device, options, dtype, kv_dtype)
    except HexinferError as error:
        if options.limit_mm_per_prompt:
            raise
        reason = "their tokens need the prefix-LM mask"
        return text_only, {"images": Decision("off", reason, (f"Images are off. {error}",))}
    cache = format_bytes(options.encoder_cache_bytes)
    reason = f"with {cache} of encoder cache on the host; --language-model-only turns them off"
    return model, {"images": Decision(f"up to {options.max_images}", reason)}
