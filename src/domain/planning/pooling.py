"""The plan of a pooling model. It has no cache, and each sequence runs whole in one step."""

import bisect
from collections.abc import Callable

import attrs

from ..cache.groups import CacheGroups
from ..decision import Decision
from ..dtypes import DType, KVDType, Layout
from ..errors import HexinferError
from ..model.quantization.schemes import UNQUANTIZED, Quantization
from ..model.spec import ModelSpec
from ..platform.declaration import DeviceFacts, Platform
from ..units import format_bytes
from .budget import Budget, Footprint, usable_memory
from .choices import (
    check_context,
    check_weight_formats,
    choose_linear_backend,
    choose_quantization,
    reference_ops,
    step_tokens,
)
from .footprint import StepLimits, weight_bytes
from .kv_dtype import choose_dtype
from .options import EngineOptions
from .plan import Plan
from .sharding import Sharding, share_of_host

_ONLY_FOR_GENERATING = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "kv_role",
    "speculative_config",
    "enable_prompt_embeds",
    "enable_lora",
)
_SHORTEST_CONTEXT = 16
# A token's id, position and type, and a sequence's start, and its first pooled row and their count.
_INDICES = 6


def make_pooling_plan(
    model: ModelSpec,
    platform: Platform,
    device: DeviceFacts,
    options: EngineOptions,
    *,
    adapter: Decision[str] | None = None,
    **for_generating: object,
) -> Plan:
    """It is called as `make_plan` is."""
    assert model.pooling
    _refuse_generating_options(model, options)
    if platform.host_memory:
        device = share_of_host(device, options.data_parallel_size)
    wide = platform.float32_activations
    dtype = choose_dtype(options.dtype, model, device, float32_activations=wide)
    activation_dtype = DType.FLOAT32 if wide else dtype.value
    quantization, linear = _quantization(model, options), choose_linear_backend(platform, options)
    check_weight_formats(linear.value, quantization.value)
    weights = weight_bytes(model, dtype.value, quantization.value, linear.value)
    step, word = step_tokens(options, platform), DType.FLOAT32.size

    def footprint_at(context: int) -> Footprint:
        rows = max(context, step)
        row = model.activation_width * activation_dtype.size + _INDICES * word
        # A linear op keeps a normalised or quantised copy of its input.
        scratch = rows * max(layer.inputs for layer in model.linears) * word
        return Footprint(
            weights=weights,
            activations=rows * row + context * model.position_width * word,
            overhead=platform.overhead + scratch,
        )

    memory = _budget(device, options, footprint_at, _context(model, options))
    sequences = min(options.max_num_seqs or platform.max_num_seqs, step)
    return Plan(
        model=model,
        whole_model=model,
        sharding=Sharding(quantization=quantization.value),
        platform=platform,
        options=options,
        device=device,
        dtype=dtype.value,
        activation_dtype=activation_dtype,
        quantization=quantization.value,
        kv_cache_dtype=KVDType(dtype.value.value),
        kv_cache_layout=Layout.NHD,
        attention_backend="none",
        linear_backend=linear.value.name,
        graphs=False,
        threads=options.threads or device.cores,
        limits=StepLimits(tokens=max(memory.max_model_len.value, step), sequences=sequences),
        cache_specs=(),
        cache_groups=CacheGroups(
            kinds=(), block_size=options.block_size, block_bytes=0, interleaved=False, step=step
        ),
        memory=memory,
        decisions={
            "adapter": adapter or Decision(platform.name, "as requested"),
            "task": Decision(model.pooling.task.value, model.pooling.summary),
            "reference_ops": reference_ops(platform, sorted(model.ops - platform.own_ops)),
            "dtype": dtype.named(dtype.value.value),
            "quantization": quantization.named(quantization.value.name),
            "linear_backend": linear.named(linear.value.name),
        },
    )


def _refuse_generating_options(model: ModelSpec, options: EngineOptions) -> None:
    for field in attrs.fields(EngineOptions):
        if field.name in _ONLY_FOR_GENERATING and getattr(options, field.name) != field.default:
            raise HexinferError(
                f"--{field.name.replace('_', '-')} is only for models that generate text, and "
                f"{model.architecture} runs as a pooling model. Leave it out."
            )


def _quantization(model: ModelSpec, options: EngineOptions) -> Decision[Quantization]:
    """The small tables and the layers after the pooling stay float: they cost next to nothing."""
    assert model.pooling
    chosen = choose_quantization(attrs.evolve(model, tables=()), options)
    if model.quantization != UNQUANTIZED or chosen.value == UNQUANTIZED:
        return chosen
    kept = model.pooling.pooled_layers
    layers = {name: scheme for name, scheme in chosen.value.layers.items() if name not in kept}
    return attrs.evolve(chosen, value=attrs.evolve(chosen.value, layers=layers, ignore=kept))


def _context(model: ModelSpec, options: EngineOptions) -> Decision[int]:
    assert model.pooling
    most, tuned = model.max_positions, model.pooling.max_seq_length
    check_context(model, options)
    if options.max_model_len:
        return Decision(options.max_model_len, "as requested")
    if tuned and tuned < most:
        return Decision(tuned, f"the model's max_seq_length; it has {most} positions")
    return Decision(most, "the model's own limit")


def _budget(
    device: DeviceFacts,
    options: EngineOptions,
    footprint_at: Callable[[int], Footprint],
    context: Decision[int],
) -> Budget:
    room = usable_memory(device, options.gpu_memory_utilization)
    if (needed := footprint_at(context.value).total) > room:
        shorter = range(_SHORTEST_CONTEXT, context.value, _SHORTEST_CONTEXT)
        fitting = bisect.bisect(shorter, room, key=lambda each: footprint_at(each).total)
        finding = (
            f"With a context of {context.value} tokens the model needs {format_bytes(needed)}, "
            f"and {device.name} has {format_bytes(room)} to give."
        )
        if not fitting:
            raise HexinferError(f"{finding} Free some memory, or use a smaller or quantised model.")
        longest = shorter[fitting - 1]
        if options.max_model_len:
            raise HexinferError(f"{finding} Run with --max-model-len {longest}.")
        context = Decision(longest, "what memory holds", (f"{finding} It is cut to {longest}.",))
    footprint = footprint_at(context.value)
    return Budget(
        total=device.total_memory,
        requested=Decision(footprint.total, "all that a model with no cache needs"),
        footprint=footprint,
        kv_cache=0,
        blocks=0,
        max_model_len=context,
    )
