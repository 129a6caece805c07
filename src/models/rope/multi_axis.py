"""M-RoPE: a token has a position on each of three axes, and each frequency follows one of them.

The kernels know one position for a token. So each step gathers a table with a row for each of its
tokens, and they take that row's number as their position.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...domain.dtypes import DType
from ...ports import Device, StepShape

if TYPE_CHECKING:
    from torch import Tensor


class GatherRope:
    capturable = True

    def __init__(
        self, device: Device, table: Tensor, positions: Tensor, axes: Sequence[int]
    ) -> None:
        """`positions` is int32 [3, tokens]. Frequencies past `axes` follow the first."""
        import torch

        half = table.shape[1] // 2
        self._table, self._positions = table, positions
        self._axes = torch.tensor(([*axes] + [0] * half)[:half] * 2, device=table.device)
        self._rows = device.zeros((positions.shape[1], table.shape[1]), DType.FLOAT32)

    def table(self) -> Tensor:
        return self._rows

    def run(self, shape: StepShape) -> None:
        import torch

        index = self._positions[:, : shape.tokens].T.long().index_select(1, self._axes)
        torch.gather(self._table, 0, index, out=self._rows[: shape.tokens])
