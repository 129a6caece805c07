"""An engine stepped on its own thread, for asyncio programs."""

import asyncio
import contextlib
import itertools
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from typing import NamedTuple

from ..domain.errors import HexinferError
from ..domain.outputs import OutputDelta
from .core import Engine
from .requests import Request


class _Reader(NamedTuple):
    loop: asyncio.AbstractEventLoop
    inbox: asyncio.Queue[OutputDelta | BaseException]

    def send(self, item: OutputDelta | BaseException) -> None:
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.loop.call_soon_threadsafe(self.inbox.put_nowait, item)


class AsyncEngine:
    """Takes over stepping `engine`. Any event loop may stream, and none waits for a step."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._readers: dict[str, _Reader] = {}
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._numbers = itertools.count()
        self._closed = False
        self._gate = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="hexinfer-engine", daemon=True)
        self._thread.start()

    async def stream(self, request: Request) -> AsyncGenerator[OutputDelta, None]:
        """Yields a request's deltas. Closing or cancelling the stream aborts the request."""
        request_id = f"stream-{next(self._numbers)}"
        reader = _Reader(asyncio.get_running_loop(), asyncio.Queue())
        with self._gate:
            if self._closed:
                raise HexinferError("The engine is closed. Build a new one.")
            self._orders.put(lambda: self._admit(request_id, request, reader))
        try:
            while True:
                item = await reader.inbox.get()
                if isinstance(item, BaseException):
                    raise item
                yield item
                if item.finished:
                    return
        finally:
            self._orders.put(lambda: self._forget(request_id))

    def close(self) -> None:
        """Fails the open streams, and closes the engine."""
        with self._gate:
            self._closed = True
            self._orders.put(None)
        self._thread.join()
        self.engine.close()

    def _admit(self, request_id: str, request: Request, reader: _Reader) -> None:
        self._readers[request_id] = reader
        self.engine.add(request, request_id)

    def _forget(self, request_id: str) -> None:
        self._readers.pop(request_id, None)
        self.engine.abort(request_id)

    def _serve(self) -> None:
        while True:
            try:
                if not self._follow_orders():
                    break
                for delta in self.engine.step():
                    self._readers[delta.request_id].send(delta)
            except Exception as error:
                self._fail_all(error)
        self._fail_all(HexinferError("The engine was closed before this request finished."))

    def _follow_orders(self) -> bool:
        """Waits while there is nothing to do. Returns False once closed."""
        while not (self.engine.unfinished and self._orders.empty()):
            order = self._orders.get()
            if order is None:
                return False
            order()
        return True

    def _fail_all(self, error: Exception) -> None:
        for request_id, reader in list(self._readers.items()):
            reader.send(error)
            self._forget(request_id)
