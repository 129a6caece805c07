"""A program that replays decode steps from graphs, on any device that can capture them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import attrs

from ....ports import Command, Program, StepShape
from ..torch_device import Loop

Work = Callable[[], None]
Capture = Callable[[Work], Work]
"""Records what the work queues, without running it, and returns what replays that."""


class GraphProgram:
    """A command that does not say it is `capturable` runs on the host, between two graphs."""

    def __init__(
        self, commands: Sequence[Command], buckets: Sequence[int], capture: Capture
    ) -> None:
        self._eager = Loop(tuple(commands))
        runs = [
            (capturable, Loop(tuple(run)))
            for capturable, run in itertools.groupby(commands, _capturable)
        ]
        self._replays: dict[int, list[Work]] = {}
        # The largest goes first, so that the others fit in the memory that it took.
        for size in sorted(buckets, reverse=True):
            works = [(able, partial(run.run, StepShape(size, size, size))) for able, run in runs]
            self._replays[size] = [capture(work) if able else work for able, work in works]

    def run(self, shape: StepShape) -> None:
        bucket = min((size for size in self._replays if size >= max(shape)), default=None)
        if bucket is None or not 0 < shape.tokens == shape.sequences:
            self._eager.run(shape)
            return
        for replay in self._replays[bucket]:
            replay()


@attrs.frozen
class ScopedProgram:
    """Each thread has a current device of its own, and any thread may run a program."""

    _program: Program
    _scope: Callable[[], AbstractContextManager[object]]

    def run(self, shape: StepShape) -> None:
        with self._scope():
            self._program.run(shape)


def _capturable(command: Command) -> bool:
    return getattr(command, "capturable", False)
