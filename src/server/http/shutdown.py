"""Draining a server, and ending quietly what does not drain."""

import asyncio
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .errors import shut_down

_TICK_SECONDS = 0.1
_LAST_WORDS_SECONDS = 1


class DrainingServer(uvicorn.Server):
    """uvicorn's own timeout and forced exit leave tasks to fail as the event loop closes."""

    def __init__(self, config: uvicorn.Config, timeout: float) -> None:
        super().__init__(config)
        self._timeout = timeout

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit and sig == signal.SIGINT:
            self._timeout = 0
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        clock = asyncio.get_running_loop().time
        draining, began = asyncio.create_task(super().shutdown(sockets)), clock()
        while not draining.done() and clock() < began + self._timeout:
            await asyncio.wait([draining], timeout=_TICK_SECONDS)
        for task in self.server_state.tasks:
            task.cancel()
        await asyncio.wait([draining], timeout=_LAST_WORDS_SECONDS)
        # Closing one would wait for its client to read.
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining


class AnswerCancelled:
    """A cancelled request gets a 503, or is cut off if its answer has begun."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def noting(message: Message) -> None:
            nonlocal started
            await send(message)
            started = True

        try:
            await self._app(scope, receive, noting)
        except asyncio.CancelledError:
            if not started:
                await shut_down().send(scope, receive, send)
