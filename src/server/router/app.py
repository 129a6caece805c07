"""The router's ASGI application. It passes keys and origins on, for the servers to judge."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from urllib.parse import quote

import httpx2
from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from ...domain import HexinferError
from ..http.bodies import read_bytes
from ..http.errors import ApiError, json_response
from ..http.origins import foreign_origin
from .relay import Relay, Servers
from .split_body import SplitBody
from .upstreams import Pool

_CONNECT_SECONDS = 3
_IDLE_CONNECTIONS = 64
_SMALL_BODY = 1 << 15


def build_router(prefill: Sequence[str], decode: Sequence[str], max_body_bytes: int) -> FastAPI:
    pools = Pool("prefill", prefill), Pool("decode", decode)
    client = httpx2.AsyncClient(
        timeout=httpx2.Timeout(None, connect=_CONNECT_SECONDS),
        limits=httpx2.Limits(max_connections=None, max_keepalive_connections=_IDLE_CONNECTIONS),
        # Only the listed servers are ever called: no proxy, and no redirect.
        trust_env=False,
        follow_redirects=False,
    )
    servers = Servers(client, *pools)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with client:
            watchers = [asyncio.create_task(s.watch(client)) for p in pools for s in p.servers]
            yield
            for watcher in watchers:
                watcher.cancel()
            await asyncio.wait(watchers)

    def relay(request: Request, path: str, body: bytes | SplitBody) -> Response:
        headers = {b"content-type": b"application/json", b"accept-encoding": b"identity"}
        headers |= {key: value for key, value in request.headers.raw if key == b"authorization"}
        if (origin := foreign_origin(request.headers)) is not None:
            headers[b"origin"] = origin.encode("latin-1")
        return Relay(servers, request.method, path, headers, body)

    async def generate(request: Request) -> Response:
        raw = await read_bytes(request, max_body_bytes)
        small = len(raw) <= _SMALL_BODY
        body = SplitBody(raw) if small else await asyncio.to_thread(SplitBody, raw)
        return relay(request, request.scope["route"].path, body)

    async def forward(request: Request) -> Response:
        body = await read_bytes(request, max_body_bytes)
        return relay(request, request.scope["route"].path, body)

    async def model(request: Request, name: str) -> Response:
        return relay(request, "/v1/models/" + quote(name, safe="").replace(".", "%2E"), b"")

    async def health() -> Response:
        prefills, decodes = (sum(not s.down.is_set() for s in pool.servers) for pool in pools)
        return json_response({"prefill": prefills, "decode": decodes}, 200 if decodes else 503)

    app = FastAPI(openapi_url=None, lifespan=lifespan)
    app.get("/health")(health)
    app.get("/v1/models")(forward)
    app.get("/v1/models/{name:path}")(model)
    app.post("/v1/chat/completions")(generate)
    app.post("/v1/completions")(generate)
    app.post("/tokenize")(forward)
    app.post("/detokenize")(forward)
    for kind in (HexinferError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail} on the router.").response(error.headers)
    return ApiError.of(error).response()
