"""Multi-head latent attention (MLA): one layer's shape, and its cache, which has no V."""

import math

import attrs

from ..cache.spec import ELEMENTS, CachePlane, CacheSpec
from ..dtypes import KVDType
from ..errors import HexinferError
from .spec import AttentionSpec, ModelSpec

LATENT_KV_DTYPES = tuple(each for each in ELEMENTS if each is not KVDType.INT8_PER_TOKEN_HEAD)

# The budget counts these two bounds on float32 scratch, and the kernels keep to them.
SPLIT_HEADS = 1 << 14
"""Partial results, each of one head, that attention split over its keys may hold."""
_INDEX_SCORES = 1 << 26


@attrs.frozen
class IndexerSpec:
    """The small attention that picks the `top_k` tokens which sparse MLA attends to."""

    heads: int
    head_size: int
    top_k: int


@attrs.frozen(kw_only=True)
class LatentSpec(AttentionSpec):
    """Each head's key and value are linear in one latent, and all heads share one rotary key.

    As an `AttentionSpec` it is what the cache holds: one head of a latent and a rotary key.
    """

    latent_size: int
    rotary_size: int
    key_size: int
    """The part of a head's query and key that is not rotated."""
    value_size: int
    interleaved: bool = True
    """Rotation pairs element 2i with 2i + 1, and not i with i + rotary size / 2."""
    indexer: IndexerSpec | None = None
    kv_heads: int = attrs.field(default=1, init=False)
    window: None = attrs.field(default=None, init=False)
    softcap: None = attrs.field(default=None, init=False)
    sinks: bool = attrs.field(default=False, init=False)
    head_size: int = attrs.field(init=False)
    scale: float = attrs.field()

    @head_size.default
    def _cached(self) -> int:
        return self.latent_size + self.rotary_size

    @scale.default
    def _inverse_root(self) -> float:
        return 1 / math.sqrt(self.query_size)

    @property
    def query_size(self) -> int:
        return self.key_size + self.rotary_size

    @property
    def expansion_shape(self) -> tuple[int, int]:
        """Of the matrix that makes each head's key, and then its value, from the latent."""
        return self.heads * (self.key_size + self.value_size), self.latent_size


def latent_cache(model: ModelSpec, layer: int, dtype: KVDType) -> CacheSpec:
    """Planes `latent` and `rotary`, each of one head. An indexer adds `index`."""
    spec = model.attention[layer]
    if not isinstance(spec, LatentSpec):
        raise HexinferError(f"A model with {model.kind} needs a LatentSpec for layer {layer}.")
    return CacheSpec(latent_planes(spec, dtype))


def latent_planes(spec: LatentSpec, dtype: KVDType) -> tuple[CachePlane, ...]:
    if dtype not in LATENT_KV_DTYPES:
        raise HexinferError(f"A latent cache is {' or '.join(LATENT_KV_DTYPES)}, not {dtype}.")
    widths = {"latent": spec.latent_size, "rotary": spec.rotary_size}
    if spec.indexer:
        widths["index"] = spec.indexer.head_size
    return tuple(CachePlane(name, 1, width, ELEMENTS[dtype]) for name, width in widths.items())


def index_scores(tokens: int, context: int) -> int:
    """The scores that an indexer may hold at once. It takes a step's tokens in slices."""
    return min(tokens * context, max(_INDEX_SCORES, context))
