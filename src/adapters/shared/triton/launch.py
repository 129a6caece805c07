"""A kernel with its arguments bound, and the commands that launch kernels."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import Command, StepShape
from ..torch_device import memory_errors

Step = Callable[[int], None]
"""Queues work on so many rows."""


class Launch:
    """Compiles and loads the kernel now, so that no run ever does.

    The kernel's leading parameters, which `arguments` leaves out, are the counts of each call.
    """

    def __init__(self, kernel: Any, *, warps: int, stages: int = 1, **arguments: object) -> None:
        counts = len(kernel.arg_names) - len(arguments)
        self._arguments = [arguments[name] for name in kernel.arg_names[counts:]]
        if len(devices := _devices(self._arguments)) > 1:
            listed = " and ".join(sorted(devices))
            raise HexinferError(f"The tensors are on {listed}. Make them all with `device.zeros`.")
        with memory_errors():
            options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True}
            if arguments.get("PDL"):
                options["launch_pdl"] = True
            compiled = kernel.warmup(*[0] * counts, *self._arguments, grid=(1,), **options)
            # The interpreter compiles nothing.
            self._kernel = kernel if compiled is None else compiled
            self._kernel[1, 1, 1]  # loads it onto the device
        self.arguments = arguments

    def __call__(self, programs: int, *counts: int) -> None:
        self._kernel[programs, 1, 1](*counts, *self._arguments)


def _devices(arguments: Iterable[object]) -> set[str]:
    found = {str(each.device) for each in arguments if isinstance(each, Tensor)}
    return found.union(*(_devices(each) for each in arguments if isinstance(each, tuple)))


@attrs.frozen
class DeviceCommand:
    """It only queues work, in buffers that it already has, so a graph can capture it."""

    capturable = True
    _queue: Callable[[StepShape], None]

    def run(self, shape: StepShape) -> None:
        self._queue(shape)


@attrs.frozen(eq=False)
class StoreCommand(DeviceCommand):
    """A cache's write. It keeps its kernel's arguments, for attention to fuse it."""

    arguments: Mapping[str, Any]
    capacity: int


@attrs.frozen(eq=False)
class AttendCommand(DeviceCommand):
    _fuse: Callable[[StoreCommand], Command]

    def after(self, store: Command) -> Command | None:
        return self._fuse(store) if isinstance(store, StoreCommand) else None


def taken_by(kernel: Any, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: arguments[name] for name in kernel.arg_names if name in arguments}


def rows_command(steps: Sequence[Step], capacity: int, *, selects: bool = False) -> Command:
    def queue(shape: StepShape) -> None:
        if rows := within(shape.samples if selects else shape.tokens, capacity):
            for step in steps:
                step(rows)

    return DeviceCommand(queue)


def in_turn(*steps: Step) -> Step:
    def step(rows: int) -> None:
        for each in steps:
            each(rows)

    return step


def by_rows(steps: Mapping[int, Step]) -> Step:
    """Each is under the fewest rows that it serves."""
    return lambda rows: steps[max(fewest for fewest in steps if fewest <= rows)](rows)


def within(rows: int, capacity: int) -> int:
    if not 0 <= rows <= capacity:
        raise HexinferError(f"The step has {rows} rows, and a bound tensor has {capacity}.")
    return rows


def pieces(size: int, piece: int) -> int:
    return -(-size // piece)


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
