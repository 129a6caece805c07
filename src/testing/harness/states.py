"""A pool of recurrent states, whose pieces are scattered among poison."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...domain.model.state import StateSpec
from ...ports import StepShape
from ...ports.ops.state import StateBatch
from .harness import Harness

SLOTS = 8
_SEQUENCES = 6
_PIECES_A_BLOCK = 2


class Run(NamedTuple):
    """One sequence's part of a step."""

    start: int
    length: int
    source: int
    targets: Mapping[int, int]
    """Slots, by the row's place in the run."""


class States:
    def __init__(self, harness: Harness, spec: StateSpec, tokens: int) -> None:
        self._spec = spec
        stride, entries = -(-spec.piece_size // 16) * 16, spec.pieces // _PIECES_A_BLOCK + 1
        spots = harness.shuffled(entries * _PIECES_A_BLOCK)[: spec.pieces]
        self._places = torch.stack(
            [spots // _PIECES_A_BLOCK, 16 + spots % _PIECES_A_BLOCK * stride], 1
        )
        self._tables = harness.shuffled(SLOTS * entries).view(SLOTS, entries)
        floats = 16 + _PIECES_A_BLOCK * stride
        self.batch = StateBatch(
            pool=harness.empty(SLOTS * entries, floats, dtype=torch.float32, strided=True),
            tables=harness.put(self._tables.int()),
            places=harness.put(self._places.int()),
            query_starts=harness.ints([0] * _SEQUENCES),
            query_counts=harness.ints([0] * _SEQUENCES),
            sources=harness.ints([-1] * _SEQUENCES),
            targets=harness.ints([-1] * tokens),
        )

    def pieces(self, slot: int) -> list[Tensor]:
        return [
            self.batch.pool[int(self._tables[slot, entry]), offset : offset + self._spec.piece_size]
            for entry, offset in self._places.tolist()
        ]

    def read(self, slot: int) -> Tensor:
        if slot < 0:
            return torch.zeros(self._spec.pieces, self._spec.piece_size, dtype=torch.float64)
        return torch.stack(self.pieces(slot)).cpu().double()

    def schedule(self, runs: Sequence[Run], tokens: int) -> StepShape:
        batch = self.batch
        batch.targets.fill_(-1)
        for index, run in enumerate(runs):
            batch.query_starts[index], batch.query_counts[index] = run.start, run.length
            batch.sources[index] = run.source
            for row, slot in run.targets.items():
                batch.targets[run.start + row] = slot
        return StepShape(tokens, len(runs))
