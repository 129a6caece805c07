"""The socket, and the life of the process that serves on it."""

import contextlib
import gc
import ipaddress
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import attrs
import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from ...domain import HexinferError
from ..page.files import PageFiles
from .errors import ApiError
from .root_path import StripRootPath
from .shutdown import AnswerCancelled, DrainingServer

# Longer than clients keep an idle connection, so that none sends on one that is being closed.
_KEEP_ALIVE_SECONDS = 75
_BACKLOG = 2048


@attrs.frozen(kw_only=True)
class ListenerSettings:
    host: str
    port: int
    shutdown_timeout: int
    log_level: str = "warning"
    certificate: Path | None = None
    private_key: Path | None = None


class Listener:
    """It takes its port at once, so that a taken one is reported before the model loads."""

    def __init__(self, settings: ListenerSettings) -> None:
        if settings.private_key and not settings.certificate:
            raise HexinferError("--ssl-keyfile needs --ssl-certfile.")
        self._settings, self._socket = settings, _listening_socket(settings)
        host, port = self._socket.getsockname()[:2]
        self.is_loopback = ipaddress.ip_address(host).is_loopback
        scheme, name = "https" if settings.certificate else "http", f"[{host}]"
        self.url = f"{scheme}://{name if ':' in host else host}:{port}"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._socket.close()

    @contextlib.contextmanager
    def loading(self, root_path: str) -> Iterator[None]:
        """Meanwhile a thread serves the page, and 503 to all else. No connection is refused."""
        app = StripRootPath(PageFiles(_not_ready, root_path), root_path)
        server = self._server(app, timeout=1, lifespan=False)
        thread = threading.Thread(target=server.run, args=([self._socket.dup()],), daemon=True)
        thread.start()
        print(f"Loading. Until it is ready, {self.url} answers 503.", file=sys.stderr, flush=True)
        try:
            yield
        finally:
            server.should_exit = True
            thread.join()

    def serve(self, app: ASGIApp, announcement: str = "Listening on") -> None:
        """Until SIGTERM or SIGINT. It then lets the open requests finish."""
        server = self._server(app, self._settings.shutdown_timeout, lifespan=True)
        # uvicorn handles them only while it serves. A later one must not break the clean-up.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.handle_exit)
        # A full collection would otherwise walk all of torch's objects while every stream waits.
        gc.freeze()
        print(f"{announcement} {self.url}", file=sys.stderr, flush=True)
        server.run([self._socket])

    def _server(self, app: ASGIApp, timeout: int, *, lifespan: bool) -> DrainingServer:
        config = uvicorn.Config(
            AnswerCancelled(app),
            ws="none",
            lifespan="auto" if lifespan else "off",
            log_config=None,
            log_level=self._settings.log_level or "warning",
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            ssl_certfile=self._settings.certificate,
            ssl_keyfile=self._settings.private_key,
        )
        try:
            config.load()
        except OSError as error:
            raise HexinferError(f"Check --ssl-certfile and --ssl-keyfile: {error}.") from None
        return DrainingServer(config, timeout)


async def _not_ready(scope: Scope, receive: Receive, send: Send) -> None:
    refusal = ApiError(503, "The model is still loading. Try again soon.")
    # The connection would not outlast the loading.
    headers = {"Retry-After": "1", "Connection": "close"}
    await refusal.response(scope["path"], headers)(scope, receive, send)


def _listening_socket(settings: ListenerSettings) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        with contextlib.ExitStack() as on_error:
            # asyncio switches Nagle's delay off only on a socket that names TCP as its protocol.
            bound = on_error.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            bound.listen(_BACKLOG)
            on_error.pop_all()
    except (OSError, UnicodeError) as error:
        raise HexinferError(
            f"Cannot listen on {settings.host}:{settings.port}: {error}. Change --host or --port."
        ) from None
    return bound
