"""The `mla_sparse` backend: `triton_mla`, an indexer, and attention over what that selects."""

import attrs
import torch
from torch import Tensor

from .....domain.model.latent import IndexerSpec, LatentSpec, index_scores
from .....ports import AttentionBatch, Command, LayerCache, StepShape
from .....ports.ops.latent import LayerNorm
from .....ports.ops.latent_checks import check_index_store, check_latent_attend, check_select
from ..arguments import matrix
from ..batch import batch_arguments
from ..kernels.mla.attention import gather
from ..kernels.mla.cache import store_index
from ..kernels.mla.indexer import pick, score
from ..launch import DeviceCommand, Launch, pieces, power_of_two, within
from .arguments import cache_arguments, plane, value_scale, width_of
from .attention import TritonLatent, for_each_token
from .decode import bind_merge, split_keys
from .projections import bind_projections
from .tuning import LatentJob

_SCORING_RESIDENTS = 4
_PICK_SPAN = 2048
# A run of fewer keys saves less than its merge costs.
_SHORTEST_RUN = 128


@attrs.frozen(kw_only=True)
class _Index:
    heads: int
    heads_width: int
    size: int
    width: int
    top_k: int


class TritonSparseLatent(TritonLatent):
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
        indexer = check_index_store(queries, keys, spec, batch, cache, rope, norm)
        launch = Launch(
            store_index,
            warps=4,
            queries=matrix(queries),
            keys=matrix(keys),
            positions=batch.positions,
            slots=batch.slots,
            rope=matrix(rope),
            rope_rows=len(rope),
            weight=norm.weight,
            bias=norm.bias,
            eps=float(norm.eps),
            plane=plane(cache, "index"),
            blocks=len(cache.planes["index"]),
            scale=value_scale(cache),
            H=self._sizes(queries, spec, cache),
            X=_index(indexer),
        )
        return for_each_token(launch, queries, keys, batch.positions, batch.slots)

    def select(
        self,
        queries: Tensor,
        weights: Tensor,
        spec: LatentSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        selected: Tensor,
    ) -> Command:
        index = _index(check_select(queries, weights, spec, batch, cache, selected))
        sizes, tuning = self._sizes(queries, spec, cache), self._target.tuning
        ranges, most_sequences, _ = batch_arguments(batch)
        capacity = min(map(len, (queries, weights, selected)))
        context = max(1, batch.block_tables.shape[1] * sizes.block_size)
        at_once = max(1, index_scores(capacity, context) // context)
        scores = self._target.scratch("index scores", (at_once, context), torch.int32)
        shared = {"scores": scores, "context": context, "H": sizes, "X": index, **ranges}
        shared["blocks"] = len(cache.planes["index"])
        job = LatentJob(index.heads, index.width, cache.planes["index"].itemsize, queries.itemsize)
        keys, stages = tuning.latent.index(job)
        launch_score = Launch(
            score,
            warps=4,
            stages=stages,
            queries=matrix(queries),
            weights=matrix(weights),
            plane=plane(cache, "index"),
            KEYS=keys,
            **shared,
        )
        launch_pick = Launch(
            pick, warps=8, stages=1, selected=matrix(selected), SPAN=_PICK_SPAN, **shared
        )

        def queue(shape: StepShape) -> None:
            tokens = within(shape.tokens, capacity)
            sequences = within(shape.sequences, most_sequences)
            for first in range(0, tokens, at_once):
                rows = min(at_once, tokens - first)
                runs = pieces(tuning.processors * _SCORING_RESIDENTS, rows)
                runs = min(runs, pieces(context, _SHORTEST_RUN))
                launch_score(rows * runs, first, tokens, sequences, runs)
                launch_pick(rows, first, tokens, sequences)

        return DeviceCommand(queue)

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
        check_latent_attend(queries, spec, selected, cache, out, expansion)
        target, sizes = self._target, self._sizes(queries, spec, cache)
        around = bind_projections(target, sizes, queries, spec, cache, out, expansion)
        absorb, split, top_k = around.absorb(), split_keys(target, around), selected.shape[1]
        merge = bind_merge(target, around, split)
        launch = Launch(
            gather,
            warps=split.tiles.warps,
            stages=split.tiles.stages,
            given=around.given,
            selected=matrix(selected),
            **cache_arguments(cache),
            partial=split.partial,
            H=around.sizes,
            T=split.tiles,
            TOP=top_k,
            TOP_WIDTH=power_of_two(max(top_k, 2)),
        )

        def queue(shape: StepShape) -> None:
            if tokens := within(shape.tokens, min(around.capacity, len(selected))):
                runs = max(1, min(split.pieces // tokens, top_k // _SHORTEST_RUN))
                absorb(tokens)
                launch(tokens * runs * split.across, runs)
                if runs > 1:
                    merge(tokens * spec.heads)
                around.expand(tokens)

        return DeviceCommand(queue)


def _index(indexer: IndexerSpec) -> _Index:
    return _Index(
        heads=indexer.heads,
        heads_width=width_of(indexer.heads),
        size=indexer.head_size,
        width=width_of(indexer.head_size),
        top_k=indexer.top_k,
    )
