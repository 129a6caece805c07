"""Native commands, the device that joins them into one call, and what every op shares."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ....domain.errors import HexinferError
from ....ports import (
    Command,
    PackedWeight,
    Program,
    StepShape,
)
from ....ports.ops.checks import FOREIGN_WEIGHT
from ..torch_device import Loop, TorchDevice
from . import _kernels
from .packing import Packed, Packer


@attrs.frozen(eq=False)
class NativeCommand:
    """One op or a run of them: a single call, with the GIL released."""

    executor: _kernels.Executor
    program: _kernels.Program

    def run(self, shape: StepShape) -> None:
        # Only the main thread gets signals, so only it pays to look for Ctrl-C.
        self.program.run(shape, threading.current_thread() is threading.main_thread())


class NativeDevice(TorchDevice):
    def compile(self, commands: Sequence[Command]) -> Program:
        runs: list[Command] = []
        for executor, group in itertools.groupby(commands, _executor_of):
            if executor is None:
                runs += group
            else:
                programs = [
                    command.program for command in group if isinstance(command, NativeCommand)
                ]
                runs.append(NativeCommand(executor, executor.join(programs)))
        return runs[0] if len(runs) == 1 else Loop(runs)


def _executor_of(command: Command) -> _kernels.Executor | None:
    return command.executor if isinstance(command, NativeCommand) else None


class Context(NamedTuple):
    executor: _kernels.Executor
    packer: Packer


class NativeOp:
    def __init__(self, context: Context) -> None:
        self.executor, self.packer = context
        self._buffers: dict[tuple[int, ...], Tensor] = {}

    def _scratch(self, *shape: int) -> Tensor:
        """Commands run one at a time, so all layers of one shape use the same."""
        if shape not in self._buffers:
            self._buffers[shape] = torch.empty(shape, dtype=torch.float32)
        return self._buffers[shape]

    def _named(
        self, name: str, tensors: Mapping[str, Tensor | None], numbers: Mapping[str, float | None]
    ) -> Command:
        """Binds an op of csrc/cpu/ops/named."""
        given = {key: tensor for key, tensor in tensors.items() if tensor is not None}
        settings = {key: number for key, number in numbers.items() if number is not None}
        return self._command(self.executor.bind(name, given, settings))

    def _command(self, program: _kernels.Program) -> Command:
        return NativeCommand(self.executor, program)

    def _ours(self, weight: PackedWeight, *, gated: bool) -> Packed:
        if isinstance(weight, Packed) and (weight.executor, weight.gated) == (self.executor, gated):
            return weight
        raise HexinferError(FOREIGN_WEIGHT)
