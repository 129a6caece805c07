"""The shape of one layer's KV cache. The budget and the allocator read only this."""

import attrs

from ..dtypes import DType, KVDType
from ..model.spec import AttentionSpec, ModelSpec


@attrs.frozen
class CachePlane:
    """A tensor of [blocks, block size, heads, width], stored in the plan's layout."""

    name: str
    heads: int
    width: int
    dtype: DType

    @property
    def bytes_per_token(self) -> int:
        return self.heads * self.width * self.dtype.size


@attrs.frozen
class CacheSpec:
    planes: tuple[CachePlane, ...]

    @property
    def bytes_per_token(self) -> int:
        return sum(plane.bytes_per_token for plane in self.planes)


ELEMENTS = {
    KVDType.FLOAT32: DType.FLOAT32,
    KVDType.FLOAT16: DType.FLOAT16,
    KVDType.BFLOAT16: DType.BFLOAT16,
    KVDType.FP8_E4M3: DType.FP8_E4M3,
    KVDType.FP8_E5M2: DType.FP8_E5M2,
    KVDType.INT8_PER_TOKEN_HEAD: DType.INT8,
}


def dense_cache(model: ModelSpec, layer: int, dtype: KVDType) -> CacheSpec:
    """Planes `key` and `value`; int8 adds `key_scale` and `value_scale`, one per token and head."""
    return CacheSpec(dense_planes(model.attention[layer], dtype))


def dense_planes(attention: AttentionSpec, dtype: KVDType) -> tuple[CachePlane, ...]:
    names = ("key", "value")
    planes = [
        CachePlane(name, attention.kv_heads, attention.head_size, ELEMENTS[dtype]) for name in names
    ]
    if dtype is KVDType.INT8_PER_TOKEN_HEAD:
        planes += [
            CachePlane(f"{name}_scale", attention.kv_heads, 1, DType.FLOAT32) for name in names
        ]
    return tuple(planes)
