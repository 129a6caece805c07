"""The device port: memory, transfers, and turning commands into programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, runtime_checkable

from ..domain.dtypes import DType
from .program import Command, Program

if TYPE_CHECKING:
    import numpy as np
    import torch
    from torch import Tensor

HostArray: TypeAlias = "np.ndarray[tuple[int, ...], np.dtype[np.int32 | np.float32]]"


class Mirror(Protocol):
    """A zeroed 2-D tensor on the device, and the host's copy of it. On a CPU they are one."""

    @property
    def tensor(self) -> Tensor: ...

    @property
    def host(self) -> HostArray: ...

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        """Queues a copy of that corner. The host may write again at once."""

    def download(self) -> Callable[[], HostArray]:
        """Queues a copy to the host. Calling the result waits for it."""


class Device(Protocol):
    @property
    def torch_device(self) -> torch.device: ...

    @property
    def asynchronous(self) -> bool:
        """Whether programs return before they finish. The engine then prepares a step ahead."""

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        """A dense tensor. Running out of memory raises `MemoryError`."""

    def mirror(self, rows: int, columns: int, dtype: DType) -> Mirror: ...

    def compile(self, commands: Sequence[Command]) -> Program:
        """Takes any adapter's commands, as long as their tensors are on this device."""


@runtime_checkable
class GraphMeter(Protocol):
    """What a device adds if its facts say `measures_graph_memory`. No other is ever asked."""

    def measure_graphs(self, commands: Sequence[Command]) -> int:
        """The bytes that a program of these commands will take for all its graphs."""
