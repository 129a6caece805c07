"""The programs of a bound model."""

from collections.abc import Sequence
from typing import NamedTuple

from ...ports import Command, Program, StepShape


class EagerProgram:
    """Never a graph, whatever the device would compile."""

    def __init__(self, commands: Sequence[Command]) -> None:
        self._commands = commands

    def run(self, shape: StepShape) -> None:
        for command in self._commands:
            command.run(shape)


class Programs(NamedTuple):
    """What rank 0 can have the ranks run."""

    step: Program
    head: Program
    send_lora: Program
    take_back: Program = EagerProgram(())
    """Waits for the oldest step in a pipeline, and gives its result to the head."""
