"""Walking a step's sequences a token at a time, from each one's source to its targets."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...domain.errors import HexinferError
from ...domain.model.recurrent import ScanSpec
from ...domain.model.state import StateSpec
from ...ports import Command, StepShape
from ...ports.ops.recurrent import Decay
from ...ports.ops.state import StateBatch
from .command import HostCommand, indices, leading

Advance = Callable[..., tuple[Tensor, Tensor]]
"""From the [pieces, piece_size] state and a token's row of each input, to its result and state."""


def bind_recurrence(
    advance: Advance, inputs: Sequence[Tensor], spec: StateSpec, batch: StateBatch, out: Tensor
) -> Command:
    def pieces(slot: int) -> tuple[Tensor, Tensor]:
        entries = indices("A piece's entry", batch.places[:, 0], batch.tables.shape[1])
        room = batch.pool.shape[1] - spec.piece_size + 1
        offsets = indices("A piece's offset", batch.places[:, 1], room)
        blocks = indices("A state's block", batch.tables[slot, entries], len(batch.pool))
        return blocks[:, None], offsets[:, None] + torch.arange(spec.piece_size, device=out.device)

    def slots(tensor: Tensor) -> list[int]:
        return indices("A state's slot", tensor, len(batch.tables), -1).tolist()

    def run(shape: StepShape) -> None:
        results, targets, *rows = (leading(t, shape.tokens) for t in (out, batch.targets, *inputs))
        starts, counts, sources = (
            leading(each, shape.sequences)
            for each in (batch.query_starts, batch.query_counts, batch.sources)
        )
        zeros = batch.pool.new_zeros((spec.pieces, spec.piece_size))
        for start, count, source in zip(
            starts.tolist(), counts.tolist(), slots(sources), strict=True
        ):
            if count < 0 or not 0 <= start <= shape.tokens - count:
                raise HexinferError("A sequence's rows do not fit the step.")
            state = zeros if source < 0 or not count else batch.pool[pieces(source)]
            for row, target in enumerate(slots(targets[start : start + count]), start):
                result, state = advance(state, *(each[row].float() for each in rows))
                results[row] = result.flatten()
                if target >= 0:
                    batch.pool[pieces(target)] = state.reshape(zeros.shape)

    return HostCommand(run)


def by_head(x: Tensor, spec: ScanSpec) -> Tensor:
    """A row of q or k as [heads, key_size, 1]."""
    return x.view(spec.key_heads, -1, 1)[[spec.key_head(head) for head in range(spec.heads)]]


def step_and_decay(dt: Tensor, decay: Decay) -> tuple[Tensor, Tensor]:
    """Each is [heads, 1, 1]."""
    step = torch.nn.functional.softplus(dt + decay.bias).clamp(*decay.limits)
    return step[:, None, None], (decay.rate * step).exp()[:, None, None]
