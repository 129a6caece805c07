"""The plan's smaller decisions: quantisation, backends and graphs."""

from collections.abc import Mapping

import attrs

from ..checks import one_of
from ..decision import Decision
from ..dtypes import DType, KVDType
from ..errors import HexinferError
from ..model.quantization import AT_LOAD, MAX_INT8_INPUTS, UNQUANTIZED, Quantization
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
from .options import EngineOptions
from .routing import AttentionRequest, route_attention


def borrowed_ops(
    platform: Platform, model: ModelSpec, backend: AttentionBackendSpec
) -> Decision[str]:
    borrowed = [backend.kind.value] if backend in (REFERENCE_MLA, REFERENCE_SPARSE_MLA) else []
    borrowed += [
        op for op in dict.fromkeys((*Op, *sorted(model.ops))) if op not in platform.own_ops
    ]
    if borrowed:
        return Decision(", ".join(borrowed), f"{platform.name} has no kernels for them")
    return Decision("none", f"{platform.name} implements every op")


def choose_quantization(model: ModelSpec, options: EngineOptions) -> Decision[Quantization]:
    if model.quantization != UNQUANTIZED:
        chosen, reason = model.quantization, "the checkpoint's own int8 weights and scales"
    elif options.quantization == "w8a8":
        chosen, reason = AT_LOAD, "rotated and quantised at load"
    elif options.quantization is None:
        chosen, reason = UNQUANTIZED, "a float checkpoint; --quantization w8a8 makes it int8"
    else:
        raise HexinferError(
            f"The checkpoint is not {options.quantization}. "
            "Run with --quantization w8a8 to quantise it at load."
        )
    if options.quantize_lm_head and chosen.scheme(model.head.name) is None:
        chosen = attrs.evolve(chosen, at_load=(model.head.name,))
        reason += "; the output head is quantised at load"
    for layer in (*model.linears, model.head):
        if layer.inputs > MAX_INT8_INPUTS and chosen.scheme(layer.name):
            raise HexinferError(
                f"{layer.name} has {layer.inputs} inputs, and int8 sums are exact only up to "
                f"{MAX_INT8_INPUTS}. Run the float model."
            )
    return Decision(chosen, reason)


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
    )
    chosen = options.attention_backend or "auto"
    named = None if chosen.lower() == "auto" else chosen
    return route_attention(platform, request, named, device.missing_backends)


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
    if quantization != UNQUANTIZED and WeightFormat.W8A8 not in linear.weight_formats:
        raise HexinferError(
            f"The {linear.name} linear backend lacks W8A8 weights. Run a float checkpoint with no "
            "--quantization, or choose another --device."
        )


def choose_graphs(
    platform: Platform, options: EngineOptions, environment: Mapping[str, str]
) -> Decision[bool]:
    if options.enforce_eager:
        return Decision(False, "--enforce-eager")
    if options.tensor_parallel_size > 1:
        return Decision(False, "the exchanges between ranks are not captured")
    for name in platform.graph_switches:
        if environment.get(name):
            value = one_of(name, environment[name], ("0", "1", "false", "true"))
            return Decision(value in ("1", "true"), f"set by {name}")
    if platform.graph_switches and not platform.graphs_by_default:
        return Decision(False, f"{platform.graph_switches[0]}=1 turns them on")
    return Decision(platform.graphs_by_default, f"the default on {platform.name}")
