"""What the reference ops share."""

from collections.abc import Callable

import attrs
from torch import Tensor

from ...domain.errors import HexinferError
from ...ports import Norm, StepShape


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
