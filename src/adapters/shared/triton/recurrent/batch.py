"""A step's states as the recurrent kernels take them, and which of those kernels a step needs."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from .....domain.model.state import StateSpec
from .....ports import Command, StepShape
from .....ports.ops.state import StateBatch
from ..arguments import Matrix
from ..launch import DeviceCommand, pieces, within

Pass = Callable[[int, int, int], None]
"""Queues work, given a step's tokens and sequences, and the most rows that count as short."""


class States(NamedTuple):
    pool: Matrix
    tables: Matrix
    places: Matrix
    starts: Tensor
    counts: Tensor
    sources: Tensor
    targets: Tensor
    blocks: int
    slots: int
    entries: int
    offsets: int
    """How many multiples of 16 a piece could start at."""


def states(batch: StateBatch, spec: StateSpec) -> States:
    pool, tables, places = (
        Matrix(t, t.stride(0)) for t in (batch.pool, batch.tables, batch.places)
    )
    return States(
        pool,
        tables,
        places,
        batch.query_starts,
        batch.query_counts,
        batch.sources,
        batch.targets,
        blocks=len(batch.pool),
        slots=len(batch.tables),
        entries=batch.tables.shape[1],
        offsets=(batch.pool.shape[1] - spec.piece_size) // 16 + 1,
    )


def most_sequences(batch: States) -> int:
    return min(map(len, (batch.starts, batch.counts, batch.sources)))


def most_tiles(tokens: int, sequences: int, short: int, rows: int) -> int:
    """That the long sequences of a step can be cut into."""
    return pieces(tokens, rows) + min(sequences, tokens // (short + 1)) - 1


def recurrent_command(
    batch: States, capacity: int, short: int, steps: Pass, tiles: Pass | None
) -> Command:
    """`tiles` takes the long sequences. Where it does not run, all count as short."""
    capacity, most = min(capacity, len(batch.targets)), most_sequences(batch)

    def queue(shape: StepShape) -> None:
        tokens, sequences = within(shape.tokens, capacity), within(shape.sequences, most)
        if tiles and sequences and tokens > max(sequences, short):
            tiles(tokens, sequences, short)
            steps(tokens, sequences, short)
        elif tokens and sequences:
            steps(tokens, sequences, tokens)

    return DeviceCommand(queue)
