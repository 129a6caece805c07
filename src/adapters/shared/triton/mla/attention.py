"""The `triton_mla` backend."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from .....domain.errors import HexinferError
from .....domain.model.latent import SPLIT_HEADS, LatentSpec
from .....domain.planning.kv_dtype import kv_dtype_refusal
from .....domain.platform.declaration import AttentionBackendSpec
from .....ports import AttentionBatch, Command, LayerCache, Norm, StepShape
from .....ports.ops.checks import check_declared
from .....ports.ops.latent_checks import check_latent_attend, check_latent_store
from ..arguments import Matrix, matrix
from ..batch import batch_arguments
from ..kernels.mla.attention import decode, extend, merge, prefill, project
from ..kernels.mla.cache import store_latent
from ..launch import DeviceCommand, Launch, Step, by_rows, pieces, power_of_two, within
from ..split_kv import most_split_rows, partial_results
from ..target import Target
from ..tuning import SMALLEST_TILE
from .arguments import Given, Sizes, cache_arguments, sizes_of, value_scale
from .tuning import LatentJob, LatentTiles


class _Partial(NamedTuple):
    """Each run's result and the logarithm of its weight; then the row and runs of each token."""

    data: Tensor
    scores: Tensor
    tokens: Tensor
    firsts: Tensor
    runs: Tensor


@attrs.frozen(kw_only=True)
class _Projection:
    heads: int
    inputs: int
    outputs: int
    x_head: int
    weights_head: int
    input_stride: int
    output_stride: int


@attrs.frozen(kw_only=True, eq=False)
class Absorbed:
    """What comes before and after attention over the latents, and what it is launched with."""

    sizes: Sizes
    job: LatentJob
    given: Given
    capacity: int
    absorb: Callable[[int], None]
    expand: Callable[[int], None]


@attrs.frozen(kw_only=True, eq=False)
class Split:
    """How attention for one token at a time is cut along its keys."""

    tiles: LatentTiles
    across: int
    """The tiles that one token's heads take."""
    pieces: int
    partial: _Partial
    merge: Launch


@attrs.frozen
class TritonLatent:
    _target: Target
    _declared: AttentionBackendSpec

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
        around, tuning = self._absorbed(queries, spec, cache, out, expansion), self._target.tuning
        ranges, most_sequences, held = batch_arguments(batch)
        wide = tuning.latent.prefill(around.job).fitted(around.job, tuning.shared_memory)
        split = self._split(around, held)
        narrow = split.tiles
        runs = min(tuning.processors * wide.residents, SPLIT_HEADS // wide.rows)
        split_rows = most_split_rows(batch, around.sizes.block_size, runs, wide.rows)
        sizes = attrs.evolve(around.sizes, split_rows=split_rows)
        shared = {"given": around.given, "H": sizes, **ranges, **cache_arguments(cache)}
        launch_prefill = Launch(prefill, warps=wide.warps, stages=wide.stages, T=wide, **shared)
        launch_extend = None
        if split_rows:
            partial = partial_results(self._target, runs, wide.rows, sizes.latent_width)
            launch_extend = Launch(
                extend,
                warps=wide.warps,
                stages=wide.stages,
                T=wide,
                partial=partial,
                pieces=runs,
                **shared,
            )
        launch_decode = Launch(
            decode,
            warps=narrow.warps,
            stages=narrow.stages,
            T=narrow,
            partial=split.partial,
            pieces=split.pieces,
            PDL=tuning.pdl,
            **shared,
        )

        def queue(shape: StepShape) -> None:
            tokens = within(shape.tokens, around.capacity)
            sequences = within(shape.sequences, most_sequences)
            if not (tokens and sequences):
                return
            around.absorb(tokens)
            if tokens > sequences:
                tiles = pieces(tokens * spec.heads, wide.rows) + sequences - 1
                launch_prefill(tiles, tokens, sequences)
                if launch_extend:
                    launch_extend(runs, tokens, sequences)
            launch_decode((split.pieces + sequences - 1) * split.across, tokens, sequences)
            split.merge(sequences * spec.heads)
            around.expand(tokens)

        return DeviceCommand(queue)

    def _sizes(self, queries: Tensor, spec: LatentSpec, cache: LayerCache) -> Sizes:
        check_declared(self._declared, queries, spec, cache)
        if refusal := kv_dtype_refusal(cache.dtype, self._target.facts):
            raise HexinferError(refusal)
        return sizes_of(spec, cache)

    def _absorbed(
        self, queries: Tensor, spec: LatentSpec, cache: LayerCache, out: Tensor, expansion: Tensor
    ) -> Absorbed:
        sizes, capacity = self._sizes(queries, spec, cache), min(len(queries), len(out))
        shape = (capacity, spec.heads * spec.latent_size)
        absorbed = self._target.scratch("absorbed", shape, queries.dtype)
        stride, scale = expansion.stride(0), value_scale(cache)
        to_latent = _Projection(
            heads=spec.heads,
            inputs=spec.key_size,
            outputs=spec.latent_size,
            x_head=spec.query_size,
            weights_head=(spec.key_size + spec.value_size) * stride,
            input_stride=stride,
            output_stride=1,
        )
        to_value = attrs.evolve(
            to_latent,
            inputs=spec.latent_size,
            outputs=spec.value_size,
            x_head=spec.latent_size,
            input_stride=1,
            output_stride=stride,
        )
        width = sizes.latent_width + sizes.rotary_width
        job = LatentJob(spec.heads, width, cache.planes["latent"].itemsize, queries.itemsize)
        bind = functools.partial(self._bind_projection, job)
        return Absorbed(
            sizes=sizes,
            job=job,
            given=Given(
                absorbed=absorbed,
                queries=Matrix(queries, queries.stride(0)),
                score_scale=spec.scale * scale * math.log2(math.e),
                value_scale=scale,
            ),
            capacity=capacity,
            absorb=bind(queries, expansion, absorbed, to_latent),
            expand=bind(absorbed, expansion[spec.key_size :], out, to_value),
        )

    def _bind_projection(
        self, job: LatentJob, x: Tensor, weights: Tensor, out: Tensor, projection: _Projection
    ) -> Step:
        tuning = self._target.tuning

        def bind(rows: int, outputs: int, depth: int) -> Step:
            depth //= max(x.itemsize, weights.itemsize)
            launch = Launch(
                project,
                warps=4,
                stages=3,
                x=matrix(x),
                weights=weights,
                out=matrix(out),
                P=projection,
                ROWS=rows,
                OUTPUTS=outputs,
                DEPTH=min(depth, power_of_two(max(projection.inputs, SMALLEST_TILE))),
                PDL=tuning.pdl,
            )
            across = projection.heads * pieces(projection.outputs, outputs)
            return lambda tokens: launch(pieces(tokens, rows) * across, tokens)

        tiles = tuning.latent.projections(job)
        return by_rows({fewest: bind(*tile) for fewest, tile in tiles.items()})

    def _split(self, around: Absorbed, tokens: int = 0) -> Split:
        """There is room to record the runs of `tokens` tokens, or of as many as there are runs."""
        tuning, scratch, sizes = self._target.tuning, self._target.scratch, around.sizes
        tiles = tuning.latent.decode(around.job).fitted(around.job, tuning.shared_memory)
        across = pieces(sizes.heads, tiles.rows)
        wish = tuning.processors * tiles.residents // across
        runs = max(1, min(wish, SPLIT_HEADS // sizes.heads))
        # Rows of a multiple of 16 bytes keep each one aligned.
        records = scratch("run records", (3, power_of_two(max(tokens, runs, 4))), torch.int32)
        partial = _Partial(
            scratch("run values", (runs, sizes.heads, sizes.latent_size), torch.float32),
            scratch("run scores", (runs, sizes.heads), torch.float32),
            *records,
        )
        absorbed, most = around.given.absorbed, power_of_two(max(runs, 2))
        launch = Launch(
            merge, warps=4, absorbed=absorbed, partial=partial, H=sizes, MOST=most, PDL=tuning.pdl
        )
        return Split(tiles=tiles, across=across, pieces=runs, partial=partial, merge=launch)


def for_each_token(launch: Launch, *bound: Tensor) -> Command:
    capacity = min(map(len, bound))

    def queue(shape: StepShape) -> None:
        if within(shape.tokens, capacity):
            launch(shape.tokens)

    return DeviceCommand(queue)
