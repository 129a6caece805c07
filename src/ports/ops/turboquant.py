"""What every TurboQuant backend shares: the keys' rotation, and the two kinds of layer.

A packed layer has the planes of `domain.cache.turboquant.packed_planes`. Elements saturate at
float16's range first, and a head that holds a NaN is stored as NaN.

- Code `i` of a head is at bit `4 * i` of its `codes`. A 3-bit code has its low two bits at bit
  `2 * i` of `codes`, and its third at bit `i` of `top_bits`.
- A key is `gain * key_levels[codes] @ rotation.T`. Its codes are those of the nearest levels to
  `key / rms(key) @ rotation`, and the gain makes it as long as it was. An 8-bit key is dense fp8.
- A value is `minimum + step * codes`, and `value_range` holds those two.
"""

from __future__ import annotations

import functools
import hashlib
import math
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import MODEL_DTYPES, KVDType
from ...domain.errors import HexinferError
from ...domain.model.spec import AttentionSpec
from ..program import Command
from ..tensors import dtype_name
from .attention import AttentionBackend, AttentionBatch, LayerCache, bind_attention
from .linear import Norm

if TYPE_CHECKING:
    from torch import Tensor

# Another seed is another format: no cache that was written with this one could be read.
_SEED = b"turboquant"
_CANDIDATES = 256
_GOLDEN_ANGLE = math.pi * (3 - math.sqrt(5))


@functools.cache
def key_rotation(size: int) -> Tensor:
    """An orthonormal float32 [size, size] on the host: sign flips and a Hadamard matrix, twice.

    One round turns a key that is all outlier into coordinates of one magnitude, which no level
    need be near. The second round's signs are the candidates that leave the lightest tails. Its
    coordinates still lie on a coarse grid, so each pair of them then turns by an angle of its own.
    """
    import torch

    stream = hashlib.shake_128(_SEED).digest((1 + _CANDIDATES) * size // 8)
    flips = [1 - 2 * (byte >> bit & 1) for byte in stream for bit in range(8)]
    signs = torch.tensor(flips, dtype=torch.float64, device="cpu").view(-1, 1, size)
    mix = _hadamard(size)
    # Rows of the result are each other's permutations, but for one in each Hadamard block.
    tails = ((mix[:: size & -size] * signs[1:]) @ mix).pow(4).sum((1, 2))
    mixed = (signs[0].T * mix * signs[1 + tails.round().argmin()]) @ mix / size
    angles = _GOLDEN_ANGLE * mixed.new_tensor(range(size // 2))
    cos, sin, (low, high) = angles.cos(), angles.sin(), mixed.chunk(2, 1)
    rotation = torch.cat((low * cos - high * sin, high * cos + low * sin), 1)
    # Rounding hides the last bits of cosines and sums, which differ between machines.
    return ((rotation * 2**24).round() / 2**24).float() + 0.0


def _hadamard(size: int) -> Tensor:
    """Times sqrt(size). A size's odd factor takes Hartley's matrix, which is nearly as flat."""
    import torch

    odd = size // (size & -size)
    angles = [[2 * math.pi * (i * j % odd) / odd for j in range(odd)] for i in range(odd)]
    rows = [[math.cos(angle) + math.sin(angle) for angle in row] for row in angles]
    matrix = torch.tensor(rows, dtype=torch.float64, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix, matrix.new_tensor([[1, 1], [1, -1]]))
    return matrix


@attrs.frozen
class TurboQuant:
    """The `turboquant` backend, from one for the uncompressed layers and one for the packed."""

    dense: AttentionBackend
    packed: AttentionBackend

    def store(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Command:
        backend, cache = self._choose(cache)
        return backend.store(
            qkv, spec, batch, cache, rope=rope, query_norm=query_norm, key_norm=key_norm
        )

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Command:
        backend, cache = self._choose(cache)
        return bind_attention(backend, queries, spec, batch, cache, out, sinks)

    def _choose(self, cache: LayerCache) -> tuple[AttentionBackend, LayerCache]:
        if not cache.dtype.is_turboquant:
            raise HexinferError(f"The turboquant backend lacks a KV cache in {cache.dtype}.")
        values = cache.planes.get("value")
        if values is None or dtype_name(values) not in MODEL_DTYPES:
            return self.packed, cache
        # A checkpoint's fp8 scales do not apply to a layer that is not compressed.
        return self.dense, LayerCache(KVDType(dtype_name(values)), cache.planes)
