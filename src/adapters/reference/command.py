"""What the reference ops share."""

from collections.abc import Callable, Iterator

import attrs
import torch
from torch import Tensor

from ...domain.errors import HexinferError
from ...ports import AttentionBatch, Norm, StepShape


@attrs.frozen
class HostCommand:
    _function: Callable[[StepShape], None]

    def run(self, shape: StepShape) -> None:
        self._function(shape)


def leading(tensor: Tensor, rows: int) -> Tensor:
    if not 0 <= rows <= len(tensor):
        raise HexinferError(f"The step has {rows} rows, and a bound tensor has {len(tensor)}.")
    return tensor[:rows]


def indices(name: str, values: Tensor, limit: int, low: int = 0) -> Tensor:
    """torch would take a negative index from the end."""
    if ((values < low) | (values >= limit)).any():
        raise HexinferError(f"{name} is outside {low} to {limit - 1}.")
    return values.long()


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    return x / (x.square().mean(-1, keepdim=True) + norm.eps).sqrt() * norm.weight


def softcap(x: Tensor, cap: float | None) -> Tensor:
    return x if cap is None else (x / cap).tanh() * cap


def indexable(tensor: Tensor) -> Tensor:
    """Not every torch can index fp8."""
    return tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor


def sequences(
    batch: AttentionBatch, block_size: int, shape: StepShape
) -> Iterator[tuple[Tensor, int, int, int]]:
    """The block table, first row, queries and length of each sequence that has any queries."""
    ranges = (batch.query_starts, batch.query_counts, batch.lengths)
    tables = leading(batch.block_tables, shape.sequences)
    for table, start, count, length in zip(
        tables, *(leading(each, shape.sequences).tolist() for each in ranges), strict=True
    ):
        fits = 0 <= count <= length <= len(table) * block_size
        if not fits or not 0 <= start <= shape.tokens - count:
            raise HexinferError("A sequence's queries or length do not fit the step.")
        if count:
            yield table, start, count, length
