"""The ports of multi-head latent attention (MLA), and of the indexer that makes it sparse.

The planes are those of `latent_cache`. In fp8, each stores `value / cache.key_scale`, saturating.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol, runtime_checkable

import attrs

from ...domain.model.latent import LatentSpec
from ..program import Command
from .attention import AttentionBatch, LayerCache
from .linear import Norm

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(eq=False)
class LayerNorm:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, with float32 tensors on the device."""

    weight: Tensor
    bias: Tensor
    eps: float


class LatentBackend(Protocol):
    def store(
        self,
        queries: Tensor,
        compressed: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        norm: Norm,
    ) -> Command:
        """Rotates the queries in place, and caches the normed latent and the rotated key.

        `queries` is [tokens, heads * query size], and each head ends with its rotary part.
        `compressed` is [tokens, latent size + rotary size]. `rope` is float32
        [positions, rotary size], the cosines and then the sines.
        """

    def attend(
        self,
        queries: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        expansion: Tensor,
    ) -> Command:
        """Causal attention over the cache as stored. `out` is [tokens, heads * value size].

        `expansion` is [heads * (key size + value size), latent size], on the device: times a
        latent, it gives each head's key and then its value. A row of padding may get anything.
        """


@runtime_checkable
class SparseLatentBackend(LatentBackend, Protocol):
    """What a backend adds if its kind is sparse MLA. `spec.indexer` gives the sizes."""

    def store_index(
        self,
        queries: Tensor,
        keys: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        norm: LayerNorm,
    ) -> Command:
        """Rotates the indexer's queries in place, and caches its key, normed and then rotated.

        They are [tokens, heads * size] and [tokens, size]. Each head *starts* with its rotary
        part, in which element `i` always pairs with element `i + rotary size / 2`.
        """

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        selected: Tensor,
    ) -> Command:
        """Picks the `top_k` best of the tokens that each token sees, or all if they are fewer.

        A score is the sum over the heads of `weight * relu(query . key)`, with `weights`
        [tokens, heads]. Of equal scores, the earliest wins. `selected` is int32 [tokens, top_k]:
        the cache slots in order of position, and then -1. A row of padding is all -1.
        """

    def attend_selected(
        self,
        queries: Tensor,
        spec: LatentSpec,
        selected: Tensor,
        cache: LayerCache,
        out: Tensor,
        *,
        expansion: Tensor,
    ) -> Command:
        """As `attend`, with each token seeing the slots in its row of `selected`."""
