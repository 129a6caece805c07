"""compressed-tensors' `quantization_config`."""

import attrs

from ...dtypes import DType
from ...errors import HexinferError
from ...json_fields import Fields
from ..groups import DOUBLED_E2M1, INPUT_GROUP, LARGEST_BLOCK, MXFP4, GroupFormat, Subscales
from .fp8 import StoredFP8
from .schemes import UNQUANTIZED, W8A8, Quantization, Scheme
from .tiles import PER_CHANNEL, PER_TENSOR, Tile, Tiled, integer_format, read_block, read_group

_INSTEAD = "Use another conversion, or the float model with --quantization w8a8, w4a8 or fp8."
_UNPACKED = ("int-quantized", "float-quantized", "naive-quantized")
_INTEGERS = {f"int{bits}": bits for bits in (2, 3, 4, 5, 6, 8)}
_FP4 = {
    "mxfp4-pack-quantized": MXFP4,
    "nvfp4-pack-quantized": GroupFormat(
        bits=4,
        levels=DOUBLED_E2M1,
        group=16,
        block=LARGEST_BLOCK,
        scales=DType.FLOAT32,
        subscales=Subscales.E4M3,
    ),
}


@attrs.frozen(kw_only=True)
class CompressedIntegers(Tiled):
    """Signed integers: as int8 in `weight`, or offset and packed in `weight_packed`."""

    decoder = "compressed_integers"

    packed: bool
    ordered: bool


@attrs.frozen(kw_only=True)
class CompressedFP4(Tiled):
    """NVFP4 and MXFP4: two e2m1 values in each byte of `weight_packed`."""

    decoder = "compressed_fp4"


def read_compressed_tensors(config: Fields) -> Quantization:
    sparsity = config.section("sparsity_config").text("format", "dense")
    if sparsity != "dense" or config.section("transform_config"):
        raise HexinferError(f"The checkpoint uses sparse storage or transforms. {_INSTEAD}")
    declared = config.section("config_groups")
    schemes = {
        target: _read_scheme(group, config.text("format", "int-quantized"))
        for group in map(declared.section, declared)
        for target in group.texts("targets")
    }
    if schemes.get("Embedding"):
        raise HexinferError(f"The checkpoint's Embedding table is quantised. {_INSTEAD}")
    if not any(schemes.values()):
        return UNQUANTIZED
    # compressed-tensors tries names, then patterns in alphabetical order, then the class.
    order = sorted(schemes, key=lambda target: (target == "Linear", "re:" in target, target))
    return Quantization(
        name="compressed-tensors",
        targets=tuple((target, schemes[target]) for target in order),
        ignore=config.texts("ignore"),
    )


def declares_fp8_cache(config: Fields) -> bool:
    if config.raw("quant_method") != "compressed-tensors":
        return False
    scheme = config.section("kv_cache_scheme")
    if scheme and _summary(scheme) != "float8 per tensor":
        raise HexinferError(
            f"The checkpoint's KV cache scheme is {_summary(scheme)}; only float8 per tensor loads."
        )
    return bool(scheme)


def _read_scheme(group: Fields, default_format: str) -> Scheme | None:
    weights, inputs = group.section("weights"), group.section("input_activations")
    if not (weights or inputs):
        return None
    if group.section("output_activations"):
        raise HexinferError(f"The checkpoint quantises output_activations. {_INSTEAD}")
    storage = group.text("format", default_format)
    scheme = (_w8a8(weights, inputs) if storage in _UNPACKED else None) or _grouped(
        weights, storage, fp8_inputs=_type(inputs) == "float8"
    )
    if scheme is None:
        raise HexinferError(
            f"The checkpoint has {'' if weights.flag('symmetric', True) else 'asymmetric '}"
            f"{_summary(weights)} weights, stored as {storage}. hexinfer reads compressed "
            f"{', '.join(_INTEGERS)}, FP8, NVFP4 and MXFP4. {_INSTEAD}"
        )
    return scheme


def _w8a8(weights: Fields, inputs: Fields) -> W8A8 | None:
    dynamic = inputs.raw("dynamic") != "local" and inputs.flag("dynamic", False)
    if (
        _summary(weights) in ("int8 per tensor", "int8 per channel")
        and weights.flag("symmetric", True)
        and _summary(inputs) == ("int8 per token" if dynamic else "int8 per tensor")
    ):
        return W8A8(dynamic=dynamic, symmetric=inputs.flag("symmetric", True))
    return None


def _grouped(weights: Fields, storage: str, *, fp8_inputs: bool) -> Tiled | None:
    """Kernels round its inputs as they need to, and never by the checkpoint's scales."""
    kind, symmetric = _type(weights), weights.flag("symmetric", True)
    if kind == "float4" and symmetric and storage in _FP4:
        tile = Tile(1, _FP4[storage].group)
        return CompressedFP4(format=_FP4[storage], tile=tile) if tile == _tile(weights) else None
    if _strategy(weights) == "tensor_group":
        return None
    if kind == "float8" and symmetric and storage in _UNPACKED:
        return StoredFP8.of(_tile(weights, INPUT_GROUP), fp8_inputs=fp8_inputs)
    if kind in _INTEGERS and storage in (*_UNPACKED, "pack-quantized"):
        tile = _tile(weights)
        return CompressedIntegers(
            format=integer_format(
                _INTEGERS[kind], tile, symmetric=symmetric, scales=DType.BFLOAT16
            ),
            tile=tile,
            packed=storage not in _UNPACKED,
            ordered=weights.raw("actorder") in (True, "group", "dynamic") and tile.inputs > 0,
        )
    return None


def _tile(weights: Fields, unit: int = 16) -> Tile:
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    match weights.choice("strategy", strategies, _strategy(weights)):
        case "tensor":
            return PER_TENSOR
        case "channel":
            return PER_CHANNEL
        case "block":
            return read_block(weights, "block_structure")
    return read_group(weights, unit=unit)


def _strategy(arguments: Fields) -> str:
    size = arguments.count("group_size", 0, low=-1)
    return arguments.text("strategy", {0: "tensor", -1: "channel"}.get(size, "group"))


def _type(arguments: Fields) -> str:
    return f"{arguments.text('type', 'int')}{arguments.count('num_bits', 8)}" if arguments else ""


def _summary(arguments: Fields) -> str:
    return f"{_type(arguments)} per {_strategy(arguments)}" if arguments else "unquantised"
