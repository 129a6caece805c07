"""The router's ASGI application. It passes keys and origins on, for the servers to judge too."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from urllib.parse import quote

import httpx2
import prometheus_client as prometheus
from fastapi import FastAPI, Request, Response
from starlette.types import ASGIApp

from ..http.application import add_operator_routes, guarded
from ..http.auth import KEY_HEADERS, OWNER_HEADER, owner_of
from ..http.bodies import SMALL_BODY, read_bytes
from ..http.errors import json_response
from ..http.origins import foreign_origin
from ..monitoring.requests import ID_HEADER, notes_of
from ..page.routes import add_page_routes
from ..settings import EMBEDDINGS_PATH, GENERATING_PATHS, RERANK_PATHS, SCORE_PATHS, RouterSettings
from .bodies import SplitBody, WholeBody
from .metrics import engine_series, own_registry
from .relay import Relay, Servers
from .upstreams import Pool

_CONNECT_SECONDS = 3
_IDLE_CONNECTIONS = 64


def build_router(settings: RouterSettings) -> ASGIApp:
    replicas, prefill = Pool("replica", settings.replicas), Pool("prefill", settings.prefill)
    pools = [replicas] if settings.replicas else [prefill, Pool("decode", settings.decode)]
    everyone = [server for pool in pools for server in pool.servers]
    client = httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=_IDLE_CONNECTIONS),
        # Only the listed servers are ever called: no proxy, and no redirect.
        trust_env=False,
        follow_redirects=False,
    )
    servers = Servers(client, prefill, pools[-1], settings.keep_alive_interval)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            watchers = [asyncio.create_task(server.watch(client)) for server in everyone]
            yield
            for watcher in watchers:
                watcher.cancel()
            await asyncio.wait(watchers)

    def relay(request: Request, path: str, body: bytes | SplitBody | WholeBody) -> Response:
        headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}
        headers |= {key: value for key, value in request.headers.raw if key in KEY_HEADERS}
        headers[ID_HEADER] = str(notes_of(request.scope)["id"]).encode()
        if settings.api_keys:
            headers[OWNER_HEADER] = owner_of(request.scope).encode()
        elif (origin := foreign_origin(request.headers)) is not None:
            headers[b"origin"] = origin.encode("latin-1")
        return Relay(servers, request.method, path, headers, body)

    async def generate(request: Request) -> Response:
        raw, path = await read_bytes(request, settings.max_body_bytes), request.scope["route"].path

        def read() -> SplitBody | WholeBody:
            if settings.replicas:
                return WholeBody(raw, path, owner_of(request.scope))
            return SplitBody(raw, path)

        body = read() if len(raw) <= SMALL_BODY else await asyncio.to_thread(read)
        return relay(request, path, body)

    async def forward(request: Request) -> Response:
        body = await read_bytes(request, settings.max_body_bytes)
        return relay(request, request.scope["route"].path, body)

    async def named(request: Request, name: str) -> Response:
        folder = request.scope["route"].path.partition("{")[0]
        return relay(request, folder + quote(name, safe="").replace(".", "%2E"), b"")

    async def health() -> Response:
        up = {pool.role: sum(server.is_up() for server in pool.servers) for pool in pools}
        return json_response(up, 200 if up[pools[-1].role] else 503)

    async def metrics() -> bytes:
        return prometheus.generate_latest(registry) + await engine_series(client, replicas.servers)

    app, registry = FastAPI(openapi_url=None, lifespan=lifespan), own_registry(everyone)
    add_operator_routes(app, health, metrics)
    add_page_routes(app, forward)
    app.get("/openapi.json")(forward)
    app.get("/v1/models")(forward)
    app.get("/v1/models/{name:path}")(named)
    app.api_route("/v1/responses/{name}", methods=["GET", "DELETE"])(named)
    for path in GENERATING_PATHS:
        app.post(path)(generate)
    pooling = (EMBEDDINGS_PATH, *SCORE_PATHS, *RERANK_PATHS)
    for path in ("/v1/messages/count_tokens", "/tokenize", "/detokenize", *pooling):
        app.post(path)(forward)
    return guarded(app, registry, settings.api_keys, settings.root_path, settings.allowed_origins)
