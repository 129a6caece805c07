"""A step's batch, in the form that every attention kernel takes it."""

from typing import NamedTuple

from torch import Tensor

from ....ports import AttentionBatch
from .launch import power_of_two

# Batches up to this size share one compiled kernel.
_FEWEST_SEQUENCES = 256


class _Batch(NamedTuple):
    starts: Tensor
    counts: Tensor
    lengths: Tensor
    tables: Tensor


def held_sequences(most: int) -> int:
    return power_of_two(max(most, _FEWEST_SEQUENCES))


def batch_arguments(batch: AttentionBatch) -> tuple[dict[str, object], int, int]:
    """The arguments, the most sequences in a step, and how many a program holds."""
    ranges = _Batch(batch.query_starts, batch.query_counts, batch.lengths, batch.block_tables)
    most = min(map(len, ranges))
    held = held_sequences(most)
    arguments = {
        "batch": ranges,
        "table_stride": batch.block_tables.stride(0),
        "columns": batch.block_tables.shape[1],
        "SEQUENCES": held,
    }
    return arguments, most, held
