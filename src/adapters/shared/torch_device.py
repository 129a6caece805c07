"""The device port on plain torch. Adapters subclass it to compile commands their own way."""

import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import attrs
import torch
from torch import Tensor

from ...domain.dtypes import DType
from ...ports import Command, HostArray, Mirror, Program, StepShape
from ...ports.tensors import torch_dtype

_MAPPED_FROM = 1 << 16


@attrs.frozen
class Loop:
    """Commands run one after another."""

    commands: Sequence[Command]

    def run(self, shape: StepShape) -> None:
        for command in self.commands:
            command.run(shape)


def map_zeros(nbytes: int) -> mmap.mmap:
    """Zeroed, page-aligned memory that costs nothing until it is touched."""
    try:
        return mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"Could not map {nbytes} bytes.") from error


@contextmanager
def memory_errors() -> Iterator[None]:
    """torch, the driver and its libraries each have their own way to run out of memory."""
    try:
        yield
    except RuntimeError as error:
        said = any(sign in str(error) for sign in ("out of memory", "ALLOC_FAILED"))
        if said or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError(str(error)) from error
        raise


class _SharedMirror:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.host: HostArray = tensor.numpy()

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        """The host's copy is the tensor."""

    def download(self) -> Callable[[], HostArray]:
        snapshot = self.host.copy()
        return lambda: snapshot


class _CopiedMirror:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._staged = torch.zeros_like(tensor, device="cpu")
        self.host: HostArray = self._staged.numpy()

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        self.tensor[:rows, :columns].copy_(self._staged[:rows, :columns])

    def download(self) -> Callable[[], HostArray]:
        snapshot: HostArray = self.tensor.cpu().numpy()
        return lambda: snapshot


class PinnedMirror:
    """Each transfer has pinned memory of its own, which torch reuses only once it is done.

    `mark` marks the end of the device's queue, and returns what waits for that point.
    """

    def __init__(self, tensor: Tensor, mark: Callable[[], Callable[[], None]]) -> None:
        self.tensor = tensor
        self.host: HostArray = torch.zeros_like(tensor, device="cpu").numpy()
        self._mark = mark

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        corner = self.host[:rows, :columns]
        staged = torch.empty(corner.shape, dtype=self.tensor.dtype, pin_memory=True)
        staged.numpy()[:] = corner
        self.tensor[:rows, :columns].copy_(staged, non_blocking=True)

    def download(self) -> Callable[[], HostArray]:
        staged = torch.empty(self.tensor.shape, dtype=self.tensor.dtype, pin_memory=True)
        staged.copy_(self.tensor, non_blocking=True)
        wait = self._mark()

        def result() -> HostArray:
            wait()
            return staged.numpy()

        return result


class TorchDevice:
    """Every transfer waits, and a program is a loop."""

    asynchronous = False

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.torch_device = torch.device(device)

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        nbytes = math.prod(shape) * dtype.size
        if self.torch_device.type == "cpu" and nbytes >= _MAPPED_FROM:
            return torch.frombuffer(map_zeros(nbytes), dtype=torch_dtype(dtype)).view(*shape)
        with memory_errors():
            return torch.zeros(tuple(shape), dtype=torch_dtype(dtype), device=self.torch_device)

    def mirror(self, rows: int, columns: int, dtype: DType) -> Mirror:
        tensor = self.zeros((rows, columns), dtype)
        return _SharedMirror(tensor) if self.torch_device.type == "cpu" else _CopiedMirror(tensor)

    def compile(self, commands: Sequence[Command]) -> Program:
        return Loop(tuple(commands))
