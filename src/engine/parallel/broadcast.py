"""How the other ranks follow rank 0: it sends each step's uploads, and which program to run.

An order is int32s in the machine's byte order: the program's number and the step's shape, and then,
for each upload, the mirror's number, its rows and columns, and that corner's values.

In a pipeline rank 0 tells its own stage, and each rank tells the one after it.
"""

from __future__ import annotations

import contextlib
import functools
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING

import attrs
import numpy as np

from ...domain.dtypes import DType
from ...domain.errors import HexinferError
from ...domain.planning.stages import Stage
from ...ports import Command, Device, HostArray, Mirror, Program, StepShape
from ...ports.collective import Ranks
from ..runner.programs import Programs

if TYPE_CHECKING:
    from torch import Tensor

ORDERS_VERSION = 2
_HEADER = 1 + len(StepShape._fields)
_FOR_EVERY_STAGE = [Programs._fields.index(name) for name in ("step", "send_lora")]


class BroadcastDevice:
    """A device that remembers its mirrors. Every rank must make the same ones, in one order."""

    def __init__(self, device: Device, ranks: Ranks, stage: Stage) -> None:
        self.torch_device, self.asynchronous = device.torch_device, device.asynchronous
        self._device, self._ranks = device, ranks
        self._mirrors: list[Mirror] = []
        self._uploads: list[bytes] = []
        self._stage = stage
        self._unrelayed: list[bytes] = []

    @property
    def mirror_shapes(self) -> list[list[int]]:
        return [list(mirror.host.shape) for mirror in self._mirrors]

    def zeros(self, shape: Sequence[int], dtype: DType) -> Tensor:
        return self._device.zeros(shape, dtype)

    def compile(self, commands: Sequence[Command]) -> Program:
        return self._device.compile(commands)

    def mirror(self, rows: int, columns: int, dtype: DType) -> Mirror:
        mirror = self._device.mirror(rows, columns, dtype)
        self._mirrors.append(mirror)
        if self._ranks.rank:
            return mirror
        return _LeadingMirror(mirror, len(self._mirrors) - 1, self._uploads, self._ranks)

    def lead(self, programs: Programs) -> Programs:
        """On rank 0: the same programs, which now run on every rank."""
        return Programs._make(
            _LeadingProgram(program, functools.partial(self._order, number), self._ranks)
            for number, program in enumerate(programs)
        )

    def follow(self, programs: Programs) -> None:
        """On any other rank: does as rank 0 does, until it closes."""
        next_order = self._ranks.take if self._stage.number else self._ranks.receive
        try:
            while True:
                self._obey(next_order(), programs)
        except HexinferError:
            if not self._ranks.closed:  # it may close before this rank is through its last step
                raise

    def _order(self, program: int, shape: StepShape) -> None:
        order = b"".join([_words(program, *shape), *self._uploads])
        self._uploads.clear()
        self._ranks.send(order)
        self._relay(program, order)

    def _obey(self, order: bytes, programs: Programs) -> None:
        words = np.frombuffer(order, np.int32)
        (program, *shape), words = words[:_HEADER].tolist(), words[_HEADER:]
        self._relay(program, order)
        while len(words):
            number, rows, columns = words[:3].tolist()
            mirror, values = self._mirrors[number], words[3 : 3 + rows * columns]
            mirror.host[:rows, :columns] = values.view(mirror.host.dtype).reshape(rows, columns)
            mirror.upload(rows, columns)
            words = words[3 + rows * columns :]
        programs[program].run(StepShape(*shape))

    def _relay(self, program: int, order: bytes) -> None:
        """The uploads of an order that is only for the first stage go with the next."""
        if self._stage.number + 1 < self._stage.count:
            header = _HEADER * DType.INT32.size
            self._unrelayed.append(order[header:])
            if program in _FOR_EVERY_STAGE:
                self._ranks.pass_on(b"".join([order[:header], *self._unrelayed]))
                self._unrelayed.clear()


class _LeadingMirror:
    def __init__(self, mirror: Mirror, number: int, uploads: list[bytes], ranks: Ranks) -> None:
        self.tensor, self.host = mirror.tensor, mirror.host
        self._mirror, self._number, self._uploads, self._ranks = mirror, number, uploads, ranks

    def upload(self, rows: int | None = None, columns: int | None = None) -> None:
        _check(self._ranks)
        corner = self.host[:rows, :columns]
        self._uploads.append(_words(self._number, *corner.shape) + corner.tobytes())
        self._mirror.upload(rows, columns)

    def download(self) -> Callable[[], HostArray]:
        wait = self._mirror.download()

        def checked() -> HostArray:
            with self._ranks.awaiting_device():
                values = wait()
            _check(self._ranks)  # a GPU goes on past an aborted exchange, with whatever it had
            return values

        return checked


@attrs.frozen
class _LeadingProgram:
    _program: Program
    _order: Callable[[StepShape], None]
    _ranks: Ranks

    def run(self, shape: StepShape) -> None:
        with _interrupt_deferred(), self._ranks.awaiting_device():
            try:
                self._order(shape)
                self._program.run(shape)
            except BaseException as error:
                self._ranks.abort(f"Rank 0 left a step unfinished, on {type(error).__name__}.")
                raise


def _words(*numbers: int) -> bytes:
    return np.array(numbers, np.int32).tobytes()


def _check(ranks: Ranks) -> None:
    if failure := ranks.failure:
        raise failure


@contextlib.contextmanager
def _interrupt_deferred() -> Iterator[None]:
    """The ranks cannot leave a step half done, so Ctrl-C waits for its end. A second does not."""
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    deferred = False

    def defer(number: int, frame: FrameType | None) -> None:
        nonlocal deferred
        if deferred:
            handler(number, frame)
        deferred = True

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if deferred:
        handler(signal.SIGINT, None)
