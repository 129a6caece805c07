"""The tables that go by position: rotary embeddings, and a scale on the queries.

A table has a row for each position. Where a model has `long_rope_after`, those rows end there, and
a second set follows from position 0, for the sequences that are longer.
"""

from __future__ import annotations

from collections.abc import Iterator
from decimal import Context, Decimal
from typing import TYPE_CHECKING

import attrs

from ...domain.dtypes import DType
from ...domain.planning.plan import Plan
from ...ports import Device

if TYPE_CHECKING:
    from torch import Tensor

_ROWS_AT_ONCE = 1024


@attrs.frozen
class LongRope:
    after: int
    frequencies: tuple[float, ...]


@attrs.frozen(kw_only=True)
class Rope:
    """Rotates the first `2 * len(frequencies)` elements of a head, half with half."""

    head_size: int
    frequencies: tuple[float, ...]
    max_positions: int
    magnitude: float = 1.0
    long: LongRope | None = None
    interleaved: bool = False
    """Neighbours turn together instead."""

    def without_rotation(self) -> Rope:
        return attrs.evolve(self, frequencies=(), long=None)

    @property
    def head_order(self) -> tuple[int, ...]:
        """Kernels rotate a whole head, its first half with its second.

        So for any other rope, q and k are loaded in an order that sets each pair half a head apart.
        That changes no score, and the other elements turn by an angle of 0.
        """
        pairs, half = len(self.frequencies), self.head_size // 2
        if not pairs or (pairs == half and not self.interleaved):
            return ()
        low, high, still = range(pairs), range(pairs, 2 * pairs), range(2 * pairs, self.head_size)
        if self.interleaved:
            low, high = range(0, 2 * pairs, 2), range(1, 2 * pairs, 2)
        return (*low, *still[: half - pairs], *high, *still[half - pairs :])

    def table(self, device: Device, plan: Plan) -> Tensor:
        """float32 [rows, head size]: the cosines, then the sines."""
        import numpy as np
        import torch

        from .trigonometry import cosine_and_sine

        table = device.zeros((_rows(plan), self.head_size), DType.FLOAT32)
        cosines, sines = table.chunk(2, 1)
        cosines.fill_(1)
        for row, positions, long in _stretches(plan):
            turning = self.long.frequencies if long and self.long else self.frequencies
            # The angle is rounded to float32, as it was when the model was trained.
            angles = np.array(positions, np.float32)[:, None] * np.array(turning, np.float32)
            found = cosine_and_sine(angles.astype(np.float64))
            for half, values in zip((cosines, sines), found, strict=True):
                scaled = torch.from_numpy((values * self.magnitude).astype(np.float32))
                half[row : row + len(positions), : len(turning)] = scaled
        return table


@attrs.frozen
class QueryScale:
    """Multiplies a query by `1 + beta * ln(1 + position // interval)`, as Llama 4 does."""

    beta: float
    interval: int

    def table(self, device: Device, plan: Plan) -> Tensor:
        import torch

        steps = range(plan.max_model_len // self.interval + 1)
        # A math library's last bits differ between processors.
        factors = torch.tensor([1 + self.beta * float(Context().ln(Decimal(1 + n))) for n in steps])
        positions = torch.tensor([at for _, positions, _ in _stretches(plan) for at in positions])
        return device.zeros((_rows(plan),), DType.FLOAT32).copy_(
            factors[positions // self.interval]
        )


def _rows(plan: Plan) -> int:
    return plan.max_model_len + (plan.long_rope_after or 0)


def _stretches(plan: Plan) -> Iterator[tuple[int, range, bool]]:
    """A table's rows, a few at a time: the first, their positions, and if they are the long set."""
    after, context = plan.long_rope_after, plan.max_model_len
    for first, count in ((0, after), (after, context)) if after else ((0, context),):
        for start in range(0, count, _ROWS_AT_ONCE):
            yield first + start, range(start, min(count, start + _ROWS_AT_ONCE)), first > 0
