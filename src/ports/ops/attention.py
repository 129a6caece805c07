"""The attention port. A backend owns its cache format, and supplies store and attend."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, TypeGuard, runtime_checkable

import attrs

from ...domain.dtypes import KVDType
from ...domain.errors import HexinferError
from ...domain.model.spec import AttentionSpec
from ..program import Command
from .linear import Norm

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class AttentionBatch:
    """Where a step's tokens stand. All are int32, written by the host before the run.

    Sequence `s` owns rows `query_starts[s]` onward, `query_counts[s]` of them, which are the last
    of its `lengths[s]` tokens. The engine keeps the entries past a step's counts as padding
    (slot -1, no queries), so a program may round a shape up.
    """

    positions: Tensor
    """[tokens]"""
    slots: Tensor
    """[tokens]: `block * block size + offset`, or -1 to store nothing."""
    query_starts: Tensor
    query_counts: Tensor
    lengths: Tensor
    block_tables: Tensor
    """[sequences, blocks]. Entries past a sequence's length mean nothing.

    Those before the window of its first query may name a block of zeros.
    """
    horizons: Tensor | None = None
    """[tokens]: the last position that each token sees, from its own to its sequence's last.

    Only a backend that declares `prefix_lm` is given any. A window still bounds how far back.
    """

    def tensors(self) -> dict[str, Tensor]:
        """Those that are present, by name."""
        return attrs.asdict(self, recurse=False, filter=lambda _, tensor: tensor is not None)


@attrs.frozen(eq=False)
class LayerCache:
    """The planes of the backend's `CacheSpec`, each [blocks, block size, heads, width].

    The layout shows only in the strides, so one kernel serves both. Unused slots hold anything.
    Where a model with windows has layers whose planes differ, other planes lie between the blocks.

    fp8 stores `value / scale`, saturating. `int8_per_token_head` stores `round(value / scale)`
    with the scale `max|value| / 127` of that token and head.
    """

    dtype: KVDType
    planes: Mapping[str, Tensor]
    key_scale: float = 1.0
    value_scale: float = 1.0


class AttentionBackend(Protocol):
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
        """Norms and rotates each head of q and k, leaves q in place, and caches k and v.

        `qkv` is [tokens, (heads + 2 * kv heads) * head size]; its k and v may be overwritten.
        `rope` is float32 [positions, head size], the cosines and then the sines. Element `i`
        pairs with element `i + head size / 2`.
        """

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
    ) -> Command:
        """Causal attention over the cache as stored. Both tensors are [tokens, heads * size]."""


class SinkAttentionBackend(AttentionBackend, Protocol):
    """A backend that declares `sinks`."""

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
        """`sinks` is float32 [heads] on the device, and is given just when `spec.sinks`.

        Each is one more score in its head's softmax, neither scaled nor capped, with a value of 0.
        """


def takes_sinks(backend: AttentionBackend) -> TypeGuard[SinkAttentionBackend]:
    """A declaration that was copied from the reference's has `sinks`, whatever its backend does."""
    return "sinks" in inspect.signature(backend.attend).parameters


def bind_attention(
    backend: AttentionBackend,
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    cache: LayerCache,
    out: Tensor,
    sinks: Tensor | None,
) -> Command:
    """Calls `attend`, of either kind of backend."""
    if sinks is None:
        return backend.attend(queries, spec, batch, cache, out)
    if not takes_sinks(backend):
        raise HexinferError(
            f"{type(backend).__name__} declares attention sinks, and its attend() takes none. "
            "Declare sinks=False, or choose another --attention-backend."
        )
    return backend.attend(queries, spec, batch, cache, out, sinks=sinks)


@runtime_checkable
class FusingCommand(Command, Protocol):
    """What an `attend` may return, dense or latent, to save a launch."""

    def after(self, store: Command) -> Command | None:
        """One command for the layer's `store` and then itself. None if it cannot fuse that one.

        Each token's slot is then its place in its sequence, and the queries may stay unrotated.
        """


def fused(store: Command, attend: Command) -> list[Command]:
    both = attend.after(store) if isinstance(attend, FusingCommand) else None
    return [both] if both else [store, attend]
