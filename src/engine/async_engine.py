"""An engine stepped on its own thread, for asyncio programs."""

import asyncio
import atexit
import contextlib
import functools
import itertools
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import NamedTuple

from ..domain.errors import HexinferError, RequestError
from ..domain.requests.outputs import OutputDelta
from .core import Engine, EngineStats
from .requests.reader import Request

_Item = OutputDelta | BaseException
_Receiver = Callable[[_Item], None]
# Seconds of adding and aborting, after which running requests get a step.
_ORDER_SECONDS = 0.05


class _Reader(NamedTuple):
    loop: asyncio.AbstractEventLoop
    receive: _Receiver


class AsyncEngine:
    """Takes over stepping `engine`. Any event loop may stream, and none waits for a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._stats = engine.stats()
        self._failure: BaseException | None = None
        self._readers: dict[str, _Reader] = {}
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._closed = False
        self._gate = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="hexinfer-engine", daemon=True)
        engine._open_runner()
        engine._driver = self._thread
        # An order of any kind has the stats read again, which frees what a transfer has released.
        engine._transfer_blocks.wake = functools.partial(self._orders.put, lambda: None)
        self._thread.start()
        # Python aborts if it shuts down around a thread that is inside the kernels.
        atexit.register(self.close)

    @property
    def failure(self) -> BaseException | None:
        """What a step last raised, failing every request that was open then, or a rank's loss."""
        return self._failure or self.engine._fault()

    def stats(self) -> EngineStats:
        """As of the last step or abort. Unlike `engine.stats()`, it never waits."""
        return self._stats

    async def stream(self, request: Request) -> AsyncGenerator[OutputDelta, None]:
        """Yields a request's deltas. Closing or cancelling the stream aborts the request."""
        inbox: asyncio.Queue[_Item] = asyncio.Queue()
        abort = self.submit(request, inbox.put_nowait)
        try:
            while True:
                item = await inbox.get()
                if isinstance(item, BaseException):
                    raise item
                yield item
                if item.finished:
                    return
        finally:
            abort()

    def submit(self, request: Request, receive: _Receiver) -> Callable[[], None]:
        """Has the running loop call `receive` with each delta, or with the error that ends them.

        Returns a function that aborts the request. Deltas already on their way still arrive.
        """
        request_id = f"stream-{next(self._numbers)}"
        reader = _Reader(asyncio.get_running_loop(), receive)
        with self._gate:
            if self._closed:
                raise HexinferError("The engine is closed. Build a new one.")
            self._orders.put(lambda: self._admit(request_id, request, reader))
        return lambda: self._orders.put(lambda: self._forget(request_id))

    def close(self) -> None:
        """Fails the open streams, and closes the engine."""
        with self._gate:
            self._closed = True
            self._orders.put(None)
        self._thread.join()
        atexit.unregister(self.close)
        self.engine.close()

    def _admit(self, request_id: str, request: Request, reader: _Reader) -> None:
        self._readers[request_id] = reader
        try:
            self.engine.add(request, request_id)
        except RequestError as error:
            _post([(self._readers.pop(request_id), error)])

    def _forget(self, request_id: str) -> None:
        self._readers.pop(request_id, None)
        self.engine.abort(request_id)

    def _serve(self) -> None:
        while True:
            try:
                if not self._follow_orders():
                    break
                self._step()
            except BaseException as error:  # a panic in a Rust library is not an Exception
                self._failure = error
                self._fail_all(error)
        self._fail_all(HexinferError("The engine was closed before this request finished."))

    def _follow_orders(self) -> bool:
        """Waits while there is nothing to do. Returns False once closed."""
        spent = 0.0
        while not (self.engine.unfinished and (self._orders.empty() or spent > _ORDER_SECONDS)):
            order, began = self._orders.get(), time.monotonic()
            if order is None:
                return False
            order()
            self._stats = self.engine.stats()
            spent += time.monotonic() - began
        return True

    def _step(self) -> None:
        deltas = self.engine.step()
        self._stats = self.engine.stats()
        _post((self._readers[delta.request_id], delta) for delta in deltas)
        for delta in deltas:
            if delta.finished:
                del self._readers[delta.request_id]

    def _fail_all(self, error: BaseException) -> None:
        readers = self._readers.copy()
        for request_id in readers:
            self._forget(request_id)
        self._stats = self.engine.stats()
        _post((reader, error) for reader in readers.values())


def _post(mail: Iterable[tuple[_Reader, _Item]]) -> None:
    """Wakes each loop once: on a CPU, every wake-up takes a core from the kernels."""
    bundles: dict[asyncio.AbstractEventLoop, list[tuple[_Receiver, _Item]]] = {}
    for reader, item in mail:
        bundles.setdefault(reader.loop, []).append((reader.receive, item))
    for loop, bundle in bundles.items():
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_deliver, loop, bundle)


def _deliver(loop: asyncio.AbstractEventLoop, bundle: list[tuple[_Receiver, _Item]]) -> None:
    for receive, item in bundle:
        try:
            receive(item)
        except Exception as error:  # one reader's fault must not cost the others their deltas
            loop.call_exception_handler({"message": "A receiver failed", "exception": error})
