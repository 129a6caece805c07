"""The `route` command."""

import logging
from pathlib import Path
from typing import Annotated

from ..domain import HexinferError
from ..domain.checks import one_of
from ..domain.units import parse_bytes
from ..server.settings import MAX_BODY_BYTES
from .serve import LOG_LEVELS, flag


def route(
    *,
    prefill: Annotated[list[str], flag("The URLs of the prefill servers.")],
    decode: Annotated[list[str], flag("The URLs of the decode servers.")],
    host: Annotated[str, flag("0.0.0.0 lets other machines in.")] = "127.0.0.1",
    port: Annotated[int, flag("0 takes a free port.", min=0, max=65535)] = 8000,
    max_body_bytes: Annotated[str, flag("The largest request.")] = f"{MAX_BODY_BYTES >> 20}MiB",
    shutdown_timeout: Annotated[
        int, flag("Seconds that open requests get after SIGTERM.", min=0)
    ] = 300,
    ssl_certfile: Annotated[Path | None, flag("Serve HTTPS.", exists=True)] = None,
    ssl_keyfile: Annotated[Path | None, flag("The certificate's key.", exists=True)] = None,
    uvicorn_log_level: Annotated[str, flag("info logs each request.")] = "warning",
) -> None:
    """Front prefill and decode servers with one OpenAI API."""
    if ssl_keyfile and not ssl_certfile:
        raise HexinferError("--ssl-keyfile needs --ssl-certfile.")

    from ..server.http.listener import ListenerSettings, bind, listen
    from ..server.router.app import build_router

    app = build_router(prefill, decode, parse_bytes("--max-body-bytes", max_body_bytes))
    listener = ListenerSettings(
        host=host,
        port=port,
        shutdown_timeout=shutdown_timeout,
        log_level=one_of("--uvicorn-log-level", uvicorn_log_level, LOG_LEVELS),
        certificate=ssl_certfile,
        private_key=ssl_keyfile,
    )
    logging.getLogger("uvicorn").addHandler(logging.StreamHandler())
    with bind(listener) as bound:
        listen(app, bound, listener)
