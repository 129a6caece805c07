"""Binds latent attention for one token at a time, in runs of its keys that are then merged."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import attrs
import torch
from torch import Tensor

from .....domain.model.latent import SPLIT_HEADS
from ..attention import Prefill
from ..kernels.mla.attention import decode, merge
from ..kernels.mla.projections import merge_and_expand
from ..launch import (
    Launch,
    pieces,
    power_of_two,
    taken_by,
)
from ..target import Target
from .arguments import Sizes
from .projections import Absorbed
from .tuning import LatentTiles


class _Partial(NamedTuple):
    """Each run's result and the logarithm of its weight; then the row and runs of each token."""

    data: Tensor
    scores: Tensor
    tokens: Tensor
    firsts: Tensor
    runs: Tensor


@attrs.frozen(kw_only=True, eq=False)
class Split:
    """How attention for one token at a time is cut along its keys."""

    tiles: LatentTiles
    across: int
    """The tiles that one token's heads take."""
    pieces: int
    partial: _Partial


def split_keys(
    target: Target, around: Absorbed, tokens: int = 0, wish: LatentTiles | None = None
) -> Split:
    """There is room to record the runs of `tokens` tokens, or of as many as there are runs."""
    tuning, scratch, sizes = target.tuning, target.scratch, around.sizes
    tiles = (wish or tuning.latent.decode(around.job)).fitted(around.job, tuning.shared_memory)
    across = pieces(sizes.heads, tiles.rows)
    runs = max(1, min(tuning.processors * tiles.residents // across, SPLIT_HEADS // sizes.heads))
    # Rows of a multiple of 16 bytes keep each one aligned.
    records = scratch("run records", (3, power_of_two(max(tokens, runs, 4))), torch.int32)
    partial = _Partial(
        scratch("run values", (runs, sizes.heads, sizes.latent_size), torch.float32),
        scratch("run scores", (runs, sizes.heads), torch.float32),
        *records,
    )
    return Split(tiles=tiles, across=across, pieces=runs, partial=partial)


def bind_decode(split: Split, sizes: Sizes, shared: Mapping[str, Any]) -> Prefill:
    tiles = split.tiles
    launch = Launch(
        decode,
        warps=tiles.warps,
        stages=tiles.stages,
        T=tiles,
        partial=split.partial,
        pieces=split.pieces,
        H=sizes,
        **shared,
    )
    return lambda tokens, sequences: launch(
        (split.pieces + sequences - 1) * split.across, tokens, sequences
    )


def bind_merge(target: Target, around: Absorbed, split: Split) -> Launch:
    absorbed, pdl = around.given.absorbed, target.tuning.pdl
    return Launch(merge, warps=4, absorbed=absorbed, partial=split.partial, H=around.sizes, PDL=pdl)


def bind_one_token(
    target: Target, around: Absorbed, weights: Tensor, out: Tensor, shared: Mapping[str, Any]
) -> Callable[[], None] | None:
    if (choice := target.tuning.latent.one_token(around.job)) is None:
        return None
    tiles, outputs, warps = choice
    split = split_keys(target, around, 1, tiles)
    launch_decode = bind_decode(split, around.sizes, {**shared, "SEQUENCES": 1})
    launch = Launch(
        merge_and_expand,
        warps=warps,
        absorbed=around.given.absorbed,
        partial=split.partial,
        weights=weights,
        out=out,
        pieces=split.pieces,
        H=around.sizes,
        T=split.tiles,
        P=around.to_value,
        OUTPUTS=outputs,
        **taken_by(merge_and_expand, shared),
    )

    def queue() -> None:
        launch_decode(1, 1)
        launch(around.sizes.heads * pieces(around.to_value.outputs, outputs))

    return queue
