"""The block tables on the device. Each remembers what its rows hold, and writes only changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk, S
from ...domain.scheduling.sequence import KindTables
from ...ports import Device, HostArray

if TYPE_CHECKING:
    from torch import Tensor

# Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_ALIGNED_ENTRIES = 4


class OneTable:
    """For a model with no windows and no state."""

    def __init__(self, device: Device, plan: Plan) -> None:
        sequences, entries = plan.limits.sequences, -(-plan.max_model_len // plan.block_size)
        self._tables = device.mirror(sequences, entries, DType.INT32)
        self._rows: list[tuple[list[int], int]] = [([], 0)] * sequences

    def by_group(self, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each group's slots and block tables. Here the slots are written with the tokens."""
        return [(slots, self._tables.tensor)]

    def write(self, chunks: Sequence[Chunk[S]], positions: HostArray) -> None:
        widest = 0
        for row, chunk in enumerate(chunks):
            # The scheduler only appends to a list of blocks, or replaces the list.
            blocks, (held, count) = chunk.sequence.blocks, self._rows[row]
            written = count if held is blocks else 0
            if written < len(blocks):
                self._tables.host[row, written : len(blocks)] = blocks[written:]
                self._rows[row] = (blocks, len(blocks))
                widest = max(widest, len(blocks))
        if widest:
            self._tables.upload(len(chunks), widest)


class GroupTables:
    """A table, and a slot for each token, in each group of layers."""

    def __init__(self, device: Device, plan: Plan) -> None:
        limits, self._block_size = plan.limits, plan.block_size
        self._groups = groups = len(plan.cache_groups.groups)
        entries = aligned(-(-plan.max_model_len // plan.block_size))
        # A sequence's rows are neighbours, so that a small batch is a small upload.
        self._tables = device.mirror(limits.sequences * groups, entries, DType.INT32)
        self._slots = device.mirror(groups, aligned(limits.tokens), DType.INT32)
        self._slots.host[:] = -1
        self._slots.upload()
        self._tokens, self._used = limits.tokens, 0
        self._rows: dict[int, tuple[KindTables, int, int]] = {}

    def by_group(self, slots: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [
            (self._slots.tensor[group, : self._tokens], self._tables.tensor[group :: self._groups])
            for group in range(self._groups)
        ]

    def write(self, chunks: Sequence[Chunk[S]], positions: HostArray) -> None:
        row = rows = widest = 0
        for chunk in chunks:
            for tables in chunk.sequence.tables:
                if changed := self._write_kind(row, tables):
                    rows, widest = row + tables.width, max(widest, changed)
                row += tables.width
        if widest:
            self._tables.upload(rows, widest)
        counts = [chunk.end - chunk.start for chunk in chunks]
        firsts = np.repeat(np.arange(0, row, self._groups), counts)
        entries, offsets = np.divmod(positions, self._block_size)
        blocks = self._tables.host[firsts + np.arange(self._groups)[:, None], entries]
        tokens = len(positions)
        self._slots.host[:, :tokens] = blocks * self._block_size + offsets
        self._slots.host[:, tokens : self._used] = -1
        self._slots.upload(columns=max(tokens, self._used))
        self._used = tokens

    def _write_kind(self, row: int, tables: KindTables) -> int:
        """Returns the end of the entries that changed."""
        first, end, width = tables.first, tables.end, tables.width
        held, passed, written = self._rows.get(row, (None, 0, 0))
        if held is not tables:
            passed, written = first, 0
        elif passed == first and written == end:
            return 0
        self._rows[row] = (tables, first, end)
        for start, stop in ((passed, first), (written, end)):
            blocks = np.array(tables.blocks[start * width : stop * width], np.int32)
            self._tables.host[row : row + width, start:stop] = blocks.reshape(-1, width).T
        return end if written < end else first


def aligned(entries: int) -> int:
    return -(-entries // _ALIGNED_ENTRIES) * _ALIGNED_ENTRIES
