"""The `triton_mla` backend."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import attrs
from torch import Tensor

from .....domain.errors import HexinferError
from .....domain.model.latent import SPLIT_HEADS, LatentSpec
from .....domain.planning.kv_dtype import kv_dtype_refusal
from .....domain.platform.declaration import AttentionBackendSpec
from .....ports import AttentionBatch, Command, LayerCache, Norm, StepShape
from .....ports.ops.checks import check_declared
from .....ports.ops.latent_checks import check_latent_attend, check_latent_store
from ..arguments import matrix
from ..attention import Prefill
from ..batch import batch_arguments
from ..kernels.mla.attention import prefill
from ..kernels.mla.cache import store_latent
from ..launch import (
    AttendCommand,
    DeviceCommand,
    Launch,
    Step,
    StoreCommand,
    pieces,
    within,
)
from ..split_kv import bind_join, most_split_rows
from ..target import Target
from .arguments import Sizes, cache_arguments, sizes_of, value_scale
from .decode import bind_decode, bind_merge, bind_one_token, split_keys
from .projections import Absorbed, bind_projections
from .tuning import LatentTiles

OwnLatentPrefill = Callable[[Target, Sizes, Mapping[str, Any]], tuple[Any, LatentTiles] | None]
"""Gives a kernel that one kind of device has, in place of the portable one. It may decline."""


@attrs.frozen
class TritonLatent:
    _target: Target
    _declared: AttentionBackendSpec
    _own_prefill: OwnLatentPrefill | None = None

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
        check_latent_store(queries, compressed, spec, batch, cache, rope, norm)
        launch = Launch(
            store_latent,
            warps=4,
            stages=1,
            queries=matrix(queries),
            compressed=matrix(compressed),
            positions=batch.positions,
            slots=batch.slots,
            rope=matrix(rope),
            rope_rows=len(rope),
            norm=norm.weight,
            eps=float(norm.eps),
            **cache_arguments(cache),
            scale=value_scale(cache),
            H=self._sizes(queries, spec, cache),
            PDL=self._target.tuning.pdl,
        )
        return for_each_token(launch, queries, compressed, batch.positions, batch.slots)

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
        check_latent_attend(queries, spec, batch, cache, out, expansion)
        target, sizes = self._target, self._sizes(queries, spec, cache)
        around = bind_projections(target, sizes, queries, spec, cache, out, expansion)
        ranges, most_sequences, held = batch_arguments(batch)
        shared = {**ranges, **cache_arguments(cache), "given": around.given}
        shared["PDL"] = target.tuning.pdl
        queue_prefill, split = (
            self._bind_prefill(around, batch, shared),
            split_keys(target, around, held),
        )
        launch_decode, merge = bind_decode(split, sizes, shared), bind_merge(target, around, split)
        one_token = bind_one_token(target, around, expansion[spec.key_size :], out, shared)

        def queue(absorb: Step, capacity: int, shape: StepShape) -> None:
            tokens = within(shape.tokens, capacity)
            sequences = within(shape.sequences, most_sequences)
            if not (tokens and sequences):
                return
            absorb(tokens)
            if one_token and tokens == sequences == 1:
                one_token()
                return
            if tokens > sequences:
                queue_prefill(tokens, sequences)
            launch_decode(tokens, sequences)
            merge(sequences * spec.heads)
            around.expand(tokens)

        def fuse(store: StoreCommand) -> Command:
            absorb, capacity = around.absorb(store.arguments), min(around.capacity, store.capacity)
            return DeviceCommand(functools.partial(queue, absorb, capacity))

        return AttendCommand(functools.partial(queue, around.absorb(), around.capacity), fuse)

    def _bind_prefill(
        self, around: Absorbed, batch: AttentionBatch, shared: Mapping[str, Any]
    ) -> Prefill:
        target, tuning, sizes = self._target, self._target.tuning, around.sizes
        own = self._own_prefill(target, sizes, shared) if self._own_prefill else None
        wish = tuning.latent.prefill(around.job)
        kernel, tiles = own or (prefill, wish.fitted(around.job, tuning.shared_memory))
        runs = min(tuning.processors * tiles.residents, SPLIT_HEADS // tiles.rows)
        split_rows = most_split_rows(batch, sizes.block_size, runs, tiles.rows)
        slots = join = None
        if split_rows:
            shape = (tiles.rows, sizes.latent_width, sizes.latent_size)
            slots, join = bind_join(target, runs, *shape, around.given.absorbed)
        launch = Launch(
            kernel,
            warps=tiles.warps,
            stages=tiles.stages,
            slots=slots,
            pieces=runs,
            H=attrs.evolve(sizes, split_rows=split_rows),
            T=tiles,
            **shared,
        )

        def queue(tokens: int, sequences: int) -> None:
            whole = pieces(tokens * sizes.heads, tiles.rows) + sequences - 1
            launch(whole + runs if join else whole, tokens, sequences)
            if join:
                join()

        return queue

    def _sizes(self, queries: Tensor, spec: LatentSpec, cache: LayerCache) -> Sizes:
        check_declared(self._declared, queries, spec, cache)
        if refusal := kv_dtype_refusal(cache.dtype, self._target.facts):
            raise HexinferError(refusal)
        return sizes_of(spec, cache)


def for_each_token(launch: Launch, *bound: Tensor) -> Command:
    capacity = min(map(len, bound))

    def queue(shape: StepShape) -> None:
        if within(shape.tokens, capacity):
            launch(shape.tokens)

    return StoreCommand(queue, launch.arguments, capacity)
