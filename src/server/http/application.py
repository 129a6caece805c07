"""What the server and the router both put around their routes."""

from collections.abc import Awaitable, Callable, Sequence

import prometheus_client as prometheus
from fastapi import FastAPI, Response
from fastapi.middleware.cors import CORSMiddleware
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ... import __version__
from ...domain import HexinferError
from ..monitoring.requests import ID_HEADER, ObserveRequests
from ..page.files import PageFiles
from .auth import RequireKey
from .errors import error_response, json_response
from .root_path import StripRootPath


def add_operator_routes(
    app: FastAPI,
    health: Callable[[], Awaitable[Response]],
    render_metrics: Callable[[], Awaitable[bytes]],
) -> None:
    async def metrics() -> Response:
        return Response(await render_metrics(), media_type="text/plain; version=0.0.4")

    async def version() -> Response:
        return json_response({"version": __version__})

    for add in (app.get("/health"), app.head("/health"), app.get("/ping"), app.post("/ping")):
        add(health)
    app.get("/metrics")(metrics)
    app.get("/version")(version)


def guarded(
    app: FastAPI,
    registry: prometheus.CollectorRegistry,
    keys: Sequence[str],
    root_path: str,
    origins: Sequence[str] = (),
) -> ASGIApp:
    for kind in (HexinferError, HTTPException, Exception):
        app.add_exception_handler(kind, error_response)
    app.router.redirect_slashes = not root_path  # the redirect would lose the prefix
    if keys:
        app.add_middleware(RequireKey, keys=keys)
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=[ID_HEADER.decode()],
        )
    return StripRootPath(PageFiles(ObserveRequests(app, registry), root_path), root_path)
