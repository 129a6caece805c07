"""The fixed buffers that tell the recurrent ops which slots a step reads and writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...domain.cache.bundle_pool import Bundle
from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk, S
from ...ports import Device
from ...ports.ops.state import StateBatch
from ...ports.tensors import torch_dtype
from .block_tables import aligned

if TYPE_CHECKING:
    from torch import Tensor

_NONE = -1


class StateInputs:
    """A sequence's own slot has the sequence's row of the tables, and any others follow those.

    So a decode step that is like the last one uploads nothing.
    """

    def __init__(self, device: Device, plan: Plan) -> None:
        limits, layout = plan.limits, plan.cache_groups.slot
        assert layout
        self._device, self._layout, self._limits = device, layout, limits
        others = min(limits.tokens, plan.memory.blocks // layout.blocks)
        self._tables = device.mirror(2 * limits.sequences + others, layout.blocks, DType.INT32)
        self._rows: dict[int, Bundle] = {}
        # Each sequence's source, and each token's target.
        self._slots = device.mirror(2, aligned(limits.tokens), DType.INT32)
        self._slots.host[:] = _NONE
        self._slots.upload()
        self._written: tuple[list[int], dict[int, int], int] = ([], {}, 0)

    def batches(self, pool: Tensor, starts: Tensor, counts: Tensor) -> list[StateBatch]:
        import torch

        sources, targets = self._slots.tensor
        dtype, device = torch_dtype(DType.INT32), self._device.torch_device
        return [
            StateBatch(
                pool=pool,
                tables=self._tables.tensor,
                places=torch.tensor(places, dtype=dtype, device=device),
                query_starts=starts,
                query_counts=counts,
                sources=sources[: self._limits.sequences],
                targets=targets[: self._limits.tokens],
            )
            for places in self._layout.places
        ]

    def write(self, chunks: Sequence[Chunk[S]]) -> None:
        own: list[Bundle] = []
        others: list[Bundle] = []
        sources, targets, tokens = [], {}, 0
        for row, (sequence, start, end, _, draft) in enumerate(chunks):
            state = sequence.state
            assert state
            own.append(state.slot)
            before = tokens - start - 1  # plus a position: the row of the token before it
            targets[before + end - len(draft)] = row
            if state.source is state.slot:
                sources.append(row)
            elif state.source:
                sources.append(len(chunks) + len(others))
                others.append(state.source)
            else:
                sources.append(_NONE)
            for position, slot in state.snapshots + state.drafts:
                targets[before + position] = len(chunks) + len(others)
                others.append(slot)
            tokens += end - start
        self._write_tables(own + others)
        if (sources, targets, tokens) != self._written:
            used, host = max(tokens, self._written[2]), self._slots.host
            host[:, :used] = _NONE
            host[0, : len(sources)] = sources
            host[1, list(targets)] = list(targets.values())
            self._slots.upload(columns=used)
            self._written = (sources, targets, tokens)

    def _write_tables(self, slots: Sequence[Bundle]) -> None:
        changed = 0
        for row, slot in enumerate(slots):
            if self._rows.get(row) is not slot:
                self._tables.host[row] = slot.blocks
                self._rows[row], changed = slot, row + 1
        if changed:
            self._tables.upload(changed)
