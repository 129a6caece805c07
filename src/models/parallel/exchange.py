"""Commands that exchange among the ranks, and gathering the columns that each holds some of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...ports import Command, Device, StepShape
from ...ports.collective import Collective
from ...ports.program import is_capturable

if TYPE_CHECKING:
    import torch
    from torch import Tensor


Step = Callable[[int], None]
"""Works on so many rows."""


@attrs.frozen
class SplitCommand:
    """Runs some of the adapter's commands, with collectives and torch's own ops around them."""

    _function: Callable[[StepShape], None]
    _inner: Sequence[Command]

    @property
    def capturable(self) -> bool:
        """The plan has graphs only where the platform captures collectives."""
        return all(map(is_capturable, self._inner))

    def run(self, shape: StepShape) -> None:
        self._function(shape)


class Exchange:
    """Joins the ranks' columns. Commands run one at a time, so all share its buffers."""

    def __init__(self, device: Device, collective: Collective, plan: Plan) -> None:
        self._device, self._collective = device, collective
        sizes = plan.sharding.exchange_bytes(plan.whole_model, plan.limits, plan.activation_dtype)
        self._memory = {
            purpose: device.zeros((nbytes,), DType.UINT8)
            for purpose, nbytes in sizes._asdict().items()
        }
        self._rank = plan.rank

    def buffer(self, purpose: str, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        nbytes = rows * width * dtype.itemsize
        if len(self._memory[purpose]) < nbytes:
            self._memory[purpose] = self._device.zeros((nbytes,), DType.UINT8)
        return self._memory[purpose][:nbytes].view(dtype).view(rows, width)

    def gather(self, shares: Sequence[range], out: Tensor, tiles: int = 1) -> tuple[Tensor, Step]:
        """Where to write this rank's columns, and the step that fills `out` with everyone's.

        A share is a run of each of `out`'s tiles.
        """
        import torch

        size, widest = len(shares), max(map(len, shares))
        sent = self.buffer("sent", len(out), widest, out.dtype)
        received = self.buffer("received", size * len(out), widest, out.dtype)

        def step(rows: int) -> None:
            filled = received[: size * rows]
            self._collective.all_gather(filled.view(-1), sent[:rows].view(-1))
            # Ranks that outnumber the KV heads hold copies of one share.
            parts = dict(zip(shares, filled.split(rows), strict=True))
            runs = [part[:, : len(share)].view(rows, tiles, -1) for share, part in parts.items()]
            torch.cat(runs, 2, out=out[:rows].view(rows, tiles, -1))

        return sent[:, : len(shares[self._rank])], step

    def gathered(self, x: Tensor, shares: Sequence[range], tiles: int = 1) -> tuple[Tensor, Step]:
        """The whole rows, and the step that fills them from `x` and the others' shares."""
        whole = self.buffer("joined", len(x), shares[-1].stop, x.dtype)
        part, gather = self.gather(shares, whole, tiles)

        def step(rows: int) -> None:
            part[:rows].copy_(x[:rows])
            gather(rows)

        return whole, step
