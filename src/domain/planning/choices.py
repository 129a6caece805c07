"""The plan's smaller decisions: quantisation, backends, graphs and the number of sequences."""

from collections.abc import Mapping, Sequence

from ..cache.groups import CacheGroups
from ..checks import one_of
from ..decision import Decision
from ..dtypes import DType, KVDType
from ..errors import HexinferError
from ..model.quantization.at_load import METHODS, quantize_at_load, with_head_at_load
from ..model.quantization.schemes import MAX_INT8_INPUTS, UNQUANTIZED, W8A8, Quantization, Scheme
from ..model.spec import ModelSpec
from ..platform.declaration import (
    REFERENCE_MLA,
    REFERENCE_SPARSE_MLA,
    AttentionBackendSpec,
    DeviceFacts,
    LinearBackendSpec,
    Op,
    Platform,
    WeightFormat,
)
from ..units import format_bytes
from .footprint import StepLimits
from .options import EngineOptions
from .routing import AttentionRequest, device_lacks, route_attention

# A sequence of a model with state is counted at this length, with one snapshot.
_USUAL_TOKENS = 512


def borrowed_ops(
    platform: Platform, model: ModelSpec, backend: AttentionBackendSpec
) -> Decision[str]:
    borrowed = [backend.kind.value] if backend in (REFERENCE_MLA, REFERENCE_SPARSE_MLA) else []
    borrowed += [
        op for op in dict.fromkeys((*Op, *sorted(model.ops))) if op not in platform.own_ops
    ]
    return reference_ops(platform, borrowed)


def reference_ops(platform: Platform, borrowed: Sequence[str]) -> Decision[str]:
    if borrowed:
        return Decision(", ".join(borrowed), f"{platform.name} has no kernels for them")
    return Decision("none", f"{platform.name} implements every op")


def choose_quantization(model: ModelSpec, options: EngineOptions) -> Decision[Quantization]:
    if model.quantization != UNQUANTIZED:
        chosen, reason = model.quantization, model.quantization.summary
        stored = {weight_format(scheme).value for scheme in chosen.schemes}
        if options.quantization in set(METHODS) - stored:
            raise HexinferError(
                f"The checkpoint is already quantised ({chosen.name}), and --quantization "
                f"{options.quantization} needs floats. Drop the flag, or use the float model."
            )
        if options.quantization not in (None, chosen.name, *METHODS):
            raise HexinferError(
                f"The checkpoint is {chosen.name}, and not {options.quantization}. "
                "Drop --quantization: a quantised checkpoint needs no flag."
            )
    elif options.quantization in METHODS:
        chosen = quantize_at_load(options.quantization, model)
        reason = chosen.summary
    elif options.quantization is None:
        chosen, reason = UNQUANTIZED, "a float checkpoint; --quantization w8a8 makes it int8"
    else:
        raise HexinferError(
            f"The checkpoint is not {options.quantization}. "
            "Run with --quantization w8a8, w4a8 or fp8 to quantise it at load."
        )
    if options.quantize_lm_head and chosen.scheme(model.head.name) is None:
        chosen = with_head_at_load(chosen, model.head.name)
        reason += "; the output head is quantised at load"
    for layer in (*model.linears, model.head):
        if layer.inputs > MAX_INT8_INPUTS and isinstance(chosen.scheme(layer.name), W8A8):
            raise HexinferError(
                f"{layer.name} has {layer.inputs} inputs, and int8 sums are exact only up to "
                f"{MAX_INT8_INPUTS}. Run the float model."
            )
    return Decision(chosen, reason)


def weight_format(scheme: Scheme) -> WeightFormat:
    if isinstance(scheme, W8A8):
        return WeightFormat.W8A8
    return WeightFormat.FP8 if scheme.format.fp8 else WeightFormat.GROUPED


def choose_attention(
    model: ModelSpec,
    platform: Platform,
    device: DeviceFacts,
    options: EngineOptions,
    dtype: DType,
    kv_dtype: KVDType,
) -> Decision[AttentionBackendSpec]:
    request = AttentionRequest(
        dtype=dtype,
        kv_dtype=kv_dtype,
        head_size=max(layer.head_size for layer in model.attention),
        kind=model.kind,
        prefix_lm=model.prefix_lm or options.enable_prompt_embeds,
        softcap=any(layer.softcap for layer in model.attention),
        sinks=any(layer.sinks for layer in model.attention),
    )
    chosen = options.attention_backend or "auto"
    named = None if chosen.lower() == "auto" else chosen
    return route_attention(platform, request, named, device_lacks(platform, device, request))


def choose_linear_backend(
    platform: Platform, options: EngineOptions
) -> Decision[LinearBackendSpec]:
    backends = {backend.name: backend for backend in platform.linear_backends}
    flag = f"--linear-backend on {platform.name}"
    name = one_of(flag, options.linear_backend, ("auto", *backends))
    if name == "auto":
        return Decision(platform.linear_backends[0], "the fastest exact one")
    widened = "; it keeps float weights as float32" if backends[name].widens_floats else ""
    return Decision(backends[name], f"as requested{widened}")


def check_weight_formats(linear: LinearBackendSpec, quantization: Quantization) -> None:
    if lacking := set(map(weight_format, quantization.schemes)) - set(linear.weight_formats):
        raise HexinferError(
            f"The {linear.name} linear backend lacks {min(lacking).name} weights, which "
            f"{quantization.name} needs. Choose another --linear-backend or --device, or run a "
            "float checkpoint with no --quantization."
        )


def choose_sequences(
    options: EngineOptions, limits: StepLimits, cache: CacheGroups, blocks: int, context: int
) -> Decision[int]:
    """A state takes its whole size from the first token, so short sequences fill a cache too."""
    count = limits.sequences
    reason = "as requested" if count == options.max_num_seqs else "the device's default"
    if count < (options.max_num_seqs or 0) or (count == limits.tokens != options.max_num_seqs):
        reason = "one for each token of a step"
    if cache.slot is None:
        return Decision(count, reason)
    state = format_bytes(cache.slot_blocks * cache.block_bytes)
    if options.max_num_seqs:
        most = blocks // cache.blocks_for(1)
        note = f"Each sequence has {state} of state, so the cache runs at most {most} at once."
        return Decision(count, reason, (note,) if most < count else ())
    tokens = min(context, _USUAL_TOKENS)
    fitting = max(1, blocks // (cache.blocks_for(tokens) + cache.slot_blocks))
    each = f"{state} of state, a snapshot and {tokens} tokens"
    if fitting < count:
        return Decision(fitting, f"what the cache holds, each with {each}")
    return Decision(count, f"{reason}; the cache holds {fitting:,}, each with {each}")


def choose_graphs(
    platform: Platform, options: EngineOptions, environment: Mapping[str, str]
) -> Decision[bool]:
    if options.enforce_eager:
        return Decision(False, "--enforce-eager")
    if options.tensor_parallel_size > 1 and not platform.captures_collectives:
        return Decision(False, f"{platform.name} cannot capture the exchanges between ranks")
    for name in platform.graph_switches:
        if environment.get(name):
            value = one_of(name, environment[name], ("0", "1", "false", "true"))
            return Decision(value in ("1", "true"), f"set by {name}")
    if platform.graph_switches and not platform.graphs_by_default:
        return Decision(False, f"{platform.graph_switches[0]}=1 turns them on")
    return Decision(platform.graphs_by_default, f"the default on {platform.name}")


def step_tokens(options: EngineOptions, platform: Platform) -> int:
    """What a step is filled to. In pooling, a longer sequence has a step to itself."""
    return options.max_num_batched_tokens or platform.max_num_batched_tokens


def check_context(model: ModelSpec, options: EngineOptions) -> None:
    if (options.max_model_len or 0) > (most := model.max_positions):
        raise HexinferError(
            f"max_model_len is {options.max_model_len}, and the model was made for {most} "
            f"positions. Run with --max-model-len {most}."
        )
