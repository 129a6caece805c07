"""The socket, and the life of the process that serves on it."""

import contextlib
import gc
import ipaddress
import signal
import socket
import sys
from pathlib import Path

import attrs
import uvicorn
from starlette.types import ASGIApp

from ...domain import HexinferError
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
    access_log: bool = True
    certificate: Path | None = None
    private_key: Path | None = None


def bind(settings: ListenerSettings) -> socket.socket:
    """Claims the port without listening, so that a taken one is reported before the model loads."""
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            settings.host, settings.port, type=socket.SOCK_STREAM
        )[0]
        with contextlib.ExitStack() as on_error:
            # asyncio switches Nagle's delay off only on a socket that names TCP as its protocol.
            bound = on_error.enter_context(socket.socket(family, kind, protocol))
            bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            bound.bind(address)
            on_error.pop_all()
    except (OSError, UnicodeError) as error:
        raise _cannot_listen(settings, error) from None
    return bound


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def listen(app: ASGIApp, bound: socket.socket, settings: ListenerSettings) -> None:
    """Serves until SIGTERM or SIGINT, then lets the open requests finish."""
    config = uvicorn.Config(
        AnswerCancelled(app),
        ws="none",
        log_config=None,
        log_level=settings.log_level,
        access_log=settings.access_log,
        backlog=_BACKLOG,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ssl_certfile=settings.certificate,
        ssl_keyfile=settings.private_key,
    )
    try:
        config.load()
    except OSError as error:
        raise HexinferError(f"Check --ssl-certfile and --ssl-keyfile: {error}.") from None
    try:
        bound.listen(_BACKLOG)
    except OSError as error:
        raise _cannot_listen(settings, error) from None
    server = DrainingServer(config, settings.shutdown_timeout)
    # uvicorn handles them only while it serves. One that comes later must not break the clean-up.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    # A full collection would otherwise walk all of torch's objects while every stream waits.
    gc.freeze()
    host, port = bound.getsockname()[:2]
    scheme, name = "https" if config.is_ssl else "http", f"[{host}]" if ":" in host else host
    print(f"Listening on {scheme}://{name}:{port}", file=sys.stderr, flush=True)
    server.run([bound])


def _cannot_listen(settings: ListenerSettings, error: Exception) -> HexinferError:
    return HexinferError(
        f"Cannot listen on {settings.host}:{settings.port}: {error}. Change --host or --port."
    )
