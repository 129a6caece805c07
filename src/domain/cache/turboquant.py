"""TurboQuant's presets: which layers are packed, into which planes, and with which levels."""

import functools
import itertools
import math
import struct
from statistics import NormalDist
from typing import NamedTuple

from ..dtypes import DType, KVDType, Layout
from ..model.spec import AttentionSpec, ModelSpec
from ..platform.declaration import AttentionBackendSpec
from .spec import CachePlane, CacheSpec, dense_cache

UNCOMPRESSED_LAYERS = 2
"""At each end of the model."""
HEAD_SIZE_UNIT = 8
"""The top bits of so many 3-bit codes fill a byte."""
FP8_BITS = 8


class Bits(NamedTuple):
    key: int
    value: int


PRESETS = {
    KVDType.TURBOQUANT_K8V4: Bits(FP8_BITS, 4),
    KVDType.TURBOQUANT_4BIT_NC: Bits(4, 4),
    KVDType.TURBOQUANT_K3V4_NC: Bits(3, 4),
    KVDType.TURBOQUANT_3BIT_NC: Bits(3, 3),
}


def packed_layers(model: ModelSpec) -> range:
    return range(UNCOMPRESSED_LAYERS, len(model.attention) - UNCOMPRESSED_LAYERS)


def turboquant_cache(model: ModelSpec, layer: int, dtype: KVDType) -> CacheSpec:
    if layer in packed_layers(model):
        return CacheSpec(packed_planes(model.attention[layer], dtype))
    return dense_cache(model, layer, KVDType(model.dtype.value))


def packed_planes(attention: AttentionSpec, dtype: KVDType) -> tuple[CachePlane, ...]:
    """A slot is spread over planes, so that each plane's rows are aligned for wide loads."""
    heads, size, bits = attention.kv_heads, attention.head_size, PRESETS[dtype]

    def codes(name: str, width: int) -> list[CachePlane]:
        parts = {"codes": 4} if width == 4 else {"codes": 2, "top_bits": 1}
        return [
            CachePlane(f"{name}_{part}", heads, size * each // 8, DType.UINT8)
            for part, each in parts.items()
        ]

    if bits.key == FP8_BITS:
        key = [CachePlane("key", heads, size, DType.FP8_E4M3)]
    else:
        key = [*codes("key", bits.key), CachePlane("key_gain", heads, 1, DType.FLOAT16)]
    return (*key, *codes("value", bits.value), CachePlane("value_range", heads, 2, DType.FLOAT16))


TURBOQUANT_BACKEND = AttentionBackendSpec(
    name="turboquant",
    softcap=True,
    sinks=True,
    kv_dtypes=tuple(PRESETS),
    layouts=(Layout.NHD, Layout.HND),
    max_head_size=256,
    cache_spec=turboquant_cache,
)


@functools.cache
def lloyd_max_levels(bits: int) -> tuple[float, ...]:
    """The levels with the least squared error on N(0, 1), ascending, and rounded to float16.

    Lloyd's iteration: each level moves to the mean of the values that are nearest to it.
    """
    normal, count = NormalDist(), 2 ** (bits - 1)
    levels, moved = [3 * (i + 0.5) / count for i in range(count)], math.inf
    while moved > 1e-9:
        edges = [0, *((a + b) / 2 for a, b in itertools.pairwise(levels)), math.inf]
        means = [
            (normal.pdf(low) - normal.pdf(high)) / (normal.cdf(high) - normal.cdf(low))
            for low, high in itertools.pairwise(edges)
        ]
        levels, moved = means, max(abs(a - b) for a, b in zip(levels, means, strict=True))
    rounded = struct.unpack(f"{count}e", struct.pack(f"{count}e", *levels))
    return (*(-level for level in reversed(rounded)), *rounded)


def key_levels(bits: int) -> tuple[float, ...]:
    """By code. The top bit is the sign, which halves the table that a GPU keeps in registers."""
    positive = lloyd_max_levels(bits)[2 ** (bits - 1) :]
    return (*positive, *(-level for level in positive))


def key_edges(bits: int) -> tuple[float, ...]:
    """The magnitudes that lie half way between two levels."""
    positive = key_levels(bits)[: 2 ** (bits - 1)]
    return tuple((a + b) / 2 for a, b in itertools.pairwise(positive))
