"""compressed-tensors' `quantization_config`."""

import re
from collections.abc import Mapping

from ...errors import HexinferError
from ...json_fields import Fields
from .schemes import UNQUANTIZED, W8A8, Quantization, matches

_SUPPORTED = "Use the float model, with --quantization w8a8 for int8."


def read_compressed_tensors(config: Fields) -> Quantization:
    sparsity = config.section("sparsity_config").text("format", "dense")
    if sparsity != "dense" or config.section("transform_config"):
        raise HexinferError(f"The checkpoint uses sparse storage or transforms. {_SUPPORTED}")
    declared = config.section("config_groups")
    schemes = {
        target: _read_scheme(group, config.text("format", "int-quantized"))
        for group in map(declared.section, declared)
        for target in group.texts("targets")
    }
    # compressed-tensors tries names, then patterns in alphabetical order, then the class.
    order = sorted(schemes, key=lambda target: (target == "Linear", "re:" in target, target))
    ignore = config.texts("ignore")
    for pattern in (*ignore, *order):
        _check_pattern(pattern)
    if not any(schemes.values()):
        return UNQUANTIZED
    return Quantization(
        name="compressed-tensors",
        targets=tuple((target, schemes[target]) for target in order),
        ignore=ignore,
    )


def declares_fp8_cache(config: Fields) -> bool:
    scheme = config.section("kv_cache_scheme")
    if scheme and _summary(scheme) != "float8 per tensor":
        raise HexinferError(
            f"The checkpoint's KV cache scheme is {_summary(scheme)}; only float8 per tensor loads."
        )
    return bool(scheme)


def _read_scheme(group: Fields, default_format: str) -> W8A8 | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not (weights or inputs):
        return None
    dynamic = inputs.flag("dynamic", False) if inputs.raw("dynamic") != "local" else False
    storage = group.text("format", default_format)
    if (
        _summary(weights) not in ("int8 per tensor", "int8 per channel")
        or not weights.flag("symmetric", True)
        or _summary(inputs) != ("int8 per token" if dynamic else "int8 per tensor")
        or storage not in ("int-quantized", "naive-quantized")
        or group.section("output_activations")
    ):
        raise HexinferError(
            f"The checkpoint has {'' if weights.flag('symmetric', True) else 'asymmetric '}"
            f"{_summary(weights)} weights and {'dynamic ' if dynamic else ''}{_summary(inputs)} "
            f"activations, stored as {storage}. The weights must be symmetric int8 per tensor or "
            "channel, and the activations int8, static per tensor or dynamic per token. "
            "Or use the float model, with --quantization w8a8."
        )
    return W8A8(dynamic=dynamic, symmetric=inputs.flag("symmetric", True))


def _summary(arguments: Mapping[str, object]) -> str:
    if not arguments:
        return "unquantised"
    kind, bits = arguments.get("type", "int"), arguments.get("num_bits", 8)
    return f"{kind}{bits} per {arguments.get('strategy') or 'tensor'}"


def _check_pattern(pattern: str) -> None:
    try:
        matches("", pattern)
    except re.error as error:
        raise HexinferError(f"quantization_config has a bad pattern {pattern}: {error}.") from None
