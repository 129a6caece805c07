"""Who sent a request, and whether they still wait for it."""

import asyncio
import contextlib
import threading
from collections.abc import Iterator

from starlette.types import Receive

from .errors import client_gone


class Client:
    def __init__(self, owner: str) -> None:
        self.owner = owner
        self._gone = threading.Event()

    def check_present(self) -> None:
        """For a worker thread, between the parts of its work."""
        if self._gone.is_set():
            raise client_gone()

    @contextlib.contextmanager
    def watched(self, receive: Receive) -> Iterator[None]:
        """Enter it once the body is read. Work that outlasts it is not wanted either."""
        watcher = asyncio.create_task(disconnection(receive))
        watcher.add_done_callback(lambda _: self._gone.set())
        try:
            yield
        finally:
            watcher.cancel()


async def disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
