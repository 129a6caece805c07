"""A program that replays steps from graphs, on any device that can capture them."""

import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

import attrs

from ....ports import Command, Program, StepShape
from ....ports.program import bucket_shapes, is_capturable
from ..torch_device import Loop

Work = Callable[[], None]
Capture = Callable[[Work], Work]
"""Records what the work queues, without running it, and returns what replays that."""


class GraphProgram:
    """A command that does not say it is `capturable` runs on the host, between two graphs."""

    def __init__(
        self,
        commands: Sequence[Command],
        buckets: Sequence[int],
        capture: Capture,
        mixed: Sequence[tuple[int, int]] = (),
    ) -> None:
        self._eager = Loop(tuple(commands))
        runs = [
            (capturable, Loop(tuple(run)))
            for capturable, run in itertools.groupby(commands, is_capturable)
        ]
        self._replays: dict[StepShape, list[Work]] = {}
        # The largest goes first, so that the others fit in the memory that it took.
        for shape in sorted(bucket_shapes(buckets, mixed), reverse=True):
            works = [(able, partial(run.run, shape)) for able, run in runs]
            self._replays[shape] = [capture(work) if able else work for able, work in works]
        self._decode = sorted(each for each in self._replays if each.tokens == each.sequences)
        self._mixed = sorted(each for each in self._replays if each.tokens > each.sequences)

    def run(self, shape: StepShape) -> None:
        buckets = self._decode if shape.tokens == shape.sequences else self._mixed
        sequences = max(shape.sequences, shape.samples)
        fitting = (b for b in buckets if b.tokens >= shape.tokens and b.sequences >= sequences)
        bucket = next(fitting, None) if shape.tokens else None
        if bucket is None:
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
