"""The `route` command."""

from collections.abc import Sequence
from typing import Annotated

from ..domain.units import parse_bytes
from ..server.settings import KEEP_ALIVE_INTERVAL, MAX_BODY_BYTES, RouterSettings
from . import listening as flags
from .flag import flag


def _urls(name: str, urls: Sequence[str]) -> list[str]:
    from ..server.router.upstreams import checked_url

    return [checked_url(name, url) for url in urls]


def route(
    *,
    replicas: Annotated[
        list[str] | None, flag("The URLs of servers of one model.", read=_urls)
    ] = None,
    prefill: Annotated[list[str] | None, flag("Or those of prefill servers.", read=_urls)] = None,
    decode: Annotated[list[str] | None, flag("And of their decode servers.", read=_urls)] = None,
    config: flags.Config = None,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    root_path: flags.RootPath = "",
    api_key: Annotated[
        list[str] | None, flags.key_flag("Keys to accept. With none, the servers judge.")
    ] = None,
    max_body_bytes: flags.MaxBodyBytes = f"{MAX_BODY_BYTES >> 20}MiB",
    keep_alive_interval: flags.KeepAlive = KEEP_ALIVE_INTERVAL,
    shutdown_timeout: flags.ShutdownTimeout = 300,
    ssl_certfile: flags.Certificate = None,
    ssl_keyfile: flags.PrivateKey = None,
    disable_log_requests: flags.NoRequestLog = False,
    uvicorn_log_level: flags.LogLevel = "warning",
) -> None:
    """Front replicas, or prefill and decode servers, with one address."""
    from ..server.http.listener import Listener, ListenerSettings
    from ..server.router.app import build_router

    settings = RouterSettings(
        replicas=replicas or (),
        prefill=prefill or (),
        decode=decode or (),
        api_keys=api_key or (),
        root_path=root_path,
        max_body_bytes=parse_bytes("--max-body-bytes", max_body_bytes),
        keep_alive_interval=keep_alive_interval,
    )
    listening = ListenerSettings(
        host=host,
        port=port,
        shutdown_timeout=shutdown_timeout,
        log_level=uvicorn_log_level,
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
    )
    with flags.logs(requests=not disable_log_requests), Listener(listening) as listener:
        listener.serve(build_router(settings))
