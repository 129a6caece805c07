"""ggml's tensor types, and the kernel format that holds each without loss."""

from typing import NamedTuple

import attrs

from ...dtypes import DType
from ...json_fields import Fields
from ...units import format_bytes
from ..groups import MXFP4, GroupFormat, Offsets, Subscales
from .schemes import Encoded, Quantization


class GGMLType(NamedTuple):
    name: str
    number: int
    block: int
    """Weights in a block."""
    size: int
    """Bytes in a block."""
    format: GroupFormat | DType
    codebook: bool = False
    """Its codes name runs of weights, which no kernel reads: each weight gets 4 bits."""

    def bytes_of(self, weights: int) -> int:
        return weights // self.block * self.size


def _codebook(*sizes: int, group: int, scales: DType = DType.FLOAT32) -> GroupFormat:
    """Code `8 * negative + i` is size i. Most scales are a fraction of a float16, so are wider."""
    positive = (*sizes, *[0] * (8 - len(sizes)))
    levels = (*positive, *(-size for size in positive))
    return attrs.evolve(_K, levels=levels, group=group, scales=scales)


_K = GroupFormat(bits=4, block=256, subscales=Subscales.INT8)
_K_MINIMUMS = attrs.evolve(_K, offsets=Offsets.MINIMUMS)
_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ3_S = _codebook(*range(1, 16, 2), group=32, scales=DType.FLOAT16)

TYPES = {
    each.name: each
    for each in (
        GGMLType("F32", 0, 1, 4, DType.FLOAT32),
        GGMLType("F16", 1, 1, 2, DType.FLOAT16),
        GGMLType("BF16", 30, 1, 2, DType.BFLOAT16),
        GGMLType("Q4_0", 2, 32, 18, GroupFormat(bits=4, signed=True)),
        GGMLType("Q4_1", 3, 32, 20, GroupFormat(bits=4, offsets=Offsets.MINIMUMS)),
        GGMLType("Q5_0", 6, 32, 22, GroupFormat(bits=5, signed=True)),
        GGMLType("Q5_1", 7, 32, 24, GroupFormat(bits=5, offsets=Offsets.MINIMUMS)),
        GGMLType("Q8_0", 8, 32, 34, GroupFormat(bits=8, signed=True)),
        GGMLType("Q2_K", 10, 256, 84, attrs.evolve(_K_MINIMUMS, bits=2, group=16)),
        GGMLType("Q3_K", 11, 256, 110, attrs.evolve(_K, bits=3, group=16, signed=True)),
        GGMLType("Q4_K", 12, 256, 144, _K_MINIMUMS),
        GGMLType("Q5_K", 13, 256, 176, attrs.evolve(_K_MINIMUMS, bits=5)),
        GGMLType("Q6_K", 14, 256, 210, attrs.evolve(_K, bits=6, group=16, signed=True)),
        GGMLType("IQ4_NL", 20, 32, 18, GroupFormat(bits=4, levels=_NONLINEAR)),
        GGMLType("IQ4_XS", 23, 256, 136, attrs.evolve(_K, levels=_NONLINEAR)),
        GGMLType("MXFP4", 39, 32, 17, MXFP4),
        GGMLType("IQ1_S", 19, 256, 50, _codebook(1, 7, 9, group=32), codebook=True),
        GGMLType("IQ1_M", 29, 256, 56, _codebook(1, 7, 9, group=16), codebook=True),
        GGMLType("IQ2_XXS", 16, 256, 66, _codebook(8, 25, 43, group=32), codebook=True),
        GGMLType("IQ2_XS", 17, 256, 74, _codebook(8, 25, 43, group=16), codebook=True),
        GGMLType("IQ2_S", 22, 256, 82, _codebook(8, 25, 43, group=16), codebook=True),
        GGMLType("IQ3_XXS", 18, 256, 98, _codebook(*range(4, 53, 8), 62, group=32), codebook=True),
        GGMLType("IQ3_S", 21, 256, 110, _IQ3_S, codebook=True),
    )
}


@attrs.frozen(kw_only=True)
class GGMLBlocks(Encoded):
    """`weight` is uint8, with a row of blocks for each output."""

    decoder = "ggml"

    type: GGMLType


SCHEMES = {
    name: GGMLBlocks(format=each.format, type=each)
    for name, each in TYPES.items()
    if isinstance(each.format, GroupFormat)
}


def read_gguf(config: Fields) -> Quantization:
    """`types` gives each type's `layers`, and how many `weights` they have in all."""
    types = config.section("types")
    if not types or set(types) - set(SCHEMES):
        raise config.refusal("types", f"must list some of {', '.join(SCHEMES)}")
    weights = {name: types.section(name).count("weights") for name in types}
    return Quantization(
        name="gguf",
        summary=_summary(weights),
        layers={
            layer: SCHEMES[name] for name in types for layer in types.section(name).texts("layers")
        },
    )


def _summary(weights: dict[str, int]) -> str:
    names, total = sorted(weights, key=weights.__getitem__, reverse=True), sum(weights.values())
    summary = "the file's " + ", ".join(f"{name} ({weights[name] / total:.0%})" for name in names)
    widened = [name for name in names if TYPES[name].codebook]
    if not widened:
        return summary
    stored = sum(TYPES[name].bytes_of(weights[name]) for name in widened)
    held = sum(SCHEMES[name].format.row_bytes(weights[name]) for name in widened)
    return (
        f"{summary}; widening {', '.join(widened)} to 4-bit codes turns {format_bytes(stored)} "
        f"into {format_bytes(held)}"
    )
