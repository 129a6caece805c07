"""What the kernels that split a sequence's keys into runs are launched with."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ....ports import AttentionBatch
from .kernels.split_kv import SHORTEST_CONTEXT, join_runs
from .launch import Launch
from .target import Target


class Partial(NamedTuple):
    """Each run's result and the logarithm of its weight, and a count of the runs that are done."""

    data: Tensor
    scores: Tensor
    finished: Tensor


def partial_results(target: Target, runs: int, rows: int, width: int) -> Partial:
    """Apart from the slots, since `decode` runs beside the kernels that fill those."""
    return Partial(
        target.scratch("decode values", (runs, rows, width), torch.float32),
        target.scratch("decode scores", (runs, rows), torch.float32),
        target.scratch("finished runs", (runs,), torch.int32),
    )


class Slots(NamedTuple):
    """For each run of a tile: its result, the logarithm of its weight, and where its rows go."""

    data: Tensor
    scores: Tensor
    offsets: Tensor
    firsts: Tensor
    runs: Tensor
    """With `firsts`, the slots of its tile. It is 0 unless the slot waits to be joined."""


def bind_join(
    target: Target, count: int, rows: int, width: int, size: int, out: Tensor
) -> tuple[Slots, Callable[[], None]]:
    slots = Slots(
        target.scratch("run values", (count, rows, width), torch.float32),
        target.scratch("run scores", (count, rows), torch.float32),
        target.scratch("slot offsets", (count, rows), torch.int64),
        target.scratch("slot firsts", (count,), torch.int32),
        target.scratch("slot runs", (count,), torch.int32),
    )
    sizes = {"ROWS": rows, "WIDTH": width, "SIZE": size}
    launch = Launch(join_runs, warps=8, slots=slots, out=out, PDL=target.tuning.pdl, **sizes)
    return slots, lambda: launch(count)


def most_split_rows(batch: AttentionBatch, block_size: int, pieces: int, tile_rows: int) -> int:
    """A sequence is split only if it leaves half of the device idle. 0 if none can ever be."""
    context = batch.block_tables.shape[1] * block_size
    possible = batch.horizons is None and context > SHORTEST_CONTEXT.value
    return possible * (pieces // 2) * tile_rows
