"""W8A8 schemes: which linear layers run in int8, and how their inputs are scaled."""

import re
from collections.abc import Mapping

import attrs

from ..errors import HexinferError
from ..json_fields import Fields

ROTATION_BLOCK = 64
# 255 x 128 x 65,536 still fits the int32 sum.
MAX_INT8_INPUTS = 65_536

_SUPPORTED = (
    "hexinfer loads float checkpoints and compressed-tensors int8 W8A8. "
    "Use the float model, with --quantization w8a8 for int8."
)


@attrs.frozen
class W8A8:
    """One layer's scheme. Weights are always symmetric."""

    dynamic: bool = True
    symmetric: bool = True
    at_load: bool = False


@attrs.frozen
class Quantization:
    """The scheme of each linear layer. The first target that matches a layer wins."""

    name: str
    targets: tuple[tuple[str, W8A8 | None], ...] = ()
    ignore: tuple[str, ...] = ()
    at_load: tuple[str, ...] = ()
    """Float layers to rotate and quantise while loading."""
    renames: tuple[tuple[str, str], ...] = ()
    """Prefixes of layers' names as the checkpoint may spell them, and as the model does."""

    def scheme(self, layer: str) -> W8A8 | None:
        if _matches(layer, self.at_load):
            return W8A8(at_load=True)
        names = [
            stored + layer.removeprefix(ours)
            for stored, ours in self.renames
            if layer.startswith(ours)
        ] or [layer]
        for target, scheme in (*((ignored, None) for ignored in self.ignore), *self.targets):
            if any(_matches(name, (target,)) for name in names):
                return scheme
        return None


UNQUANTIZED = Quantization("none")
AT_LOAD = Quantization("w8a8", at_load=("Linear",))


def rotation_block(inputs: int) -> int:
    """The Hadamard block for a layer: 64, or the largest power of two that divides its inputs."""
    return min(ROTATION_BLOCK, inputs & -inputs)


def read_quantization(config: Fields) -> Quantization:
    """The layers' schemes from a checkpoint's `quantization_config`."""
    if not config:
        return UNQUANTIZED
    method = config.text("quant_method", "unnamed")
    if method != "compressed-tensors":
        raise HexinferError(f"The checkpoint is quantised with {method}. {_SUPPORTED}")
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
    return Quantization(method, tuple((target, schemes[target]) for target in order), ignore)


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
        _matches("", (pattern,))
    except re.error as error:
        raise HexinferError(f"quantization_config has a bad pattern {pattern}: {error}.") from None


def _matches(layer: str, patterns: tuple[str, ...]) -> bool:
    return any(
        re.match(pattern[3:], layer) if pattern.startswith("re:") else pattern in (layer, "Linear")
        for pattern in patterns
    )
