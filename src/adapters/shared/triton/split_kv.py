"""What the kernels that split a sequence's keys into runs are launched with."""

from typing import NamedTuple

import torch
from torch import Tensor

from ....ports import AttentionBatch
from .kernels.split_kv import SHORTEST_CONTEXT
from .target import Target


class Partial(NamedTuple):
    """Each run's result and the logarithm of its weight, and a count of the runs that are done."""

    data: Tensor
    scores: Tensor
    finished: Tensor


def partial_results(target: Target, runs: int, rows: int, width: int) -> Partial:
    return Partial(
        target.scratch("run values", (runs, rows, width), torch.float32),
        target.scratch("run scores", (runs, rows), torch.float32),
        target.scratch("finished runs", (runs,), torch.int32),
    )


def most_split_rows(batch: AttentionBatch, block_size: int, pieces: int, tile_rows: int) -> int:
    """A sequence is split only if it leaves half of the device idle. 0 if none can ever be."""
    context = batch.block_tables.shape[1] * block_size
    possible = batch.horizons is None and context > SHORTEST_CONTEXT.value
    return possible * (pieces // 2) * tile_rows
