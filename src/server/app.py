"""The ASGI application: which route answers which path, and what guards them."""

import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException

from ..domain import HexinferError
from ..engine import AsyncEngine
from .http.auth import RequireKey
from .http.errors import ApiError
from .http.origins import RefuseForeignPages
from .openai.schema import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ReleaseBody,
    TokenizeChat,
    TokenizeText,
)
from .routes import Routes
from .settings import ServerSettings

_SCHEMAS = "#/components/schemas/"


def build_app(engine: AsyncEngine, settings: ServerSettings) -> FastAPI:
    routes = Routes(engine, settings)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(routes):
            yield

    app = FastAPI(title="hexinfer", version="1", docs_url=None, redoc_url=None, lifespan=lifespan)
    app.get("/health")(routes.health)
    app.get("/metrics")(routes.metrics)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    # The routes parse their own bodies, off the event loop, so FastAPI is told their schemas.
    bodies: list[type[Body]] = []
    for path, route, kinds in (
        ("/v1/chat/completions", routes.chat_completions, (ChatBody,)),
        ("/v1/completions", routes.completions, (CompletionBody,)),
        ("/tokenize", routes.tokenize, (TokenizeText, TokenizeChat)),
        ("/detokenize", routes.detokenize, (DetokenizeBody,)),
        ("/kv_transfer/release", routes.release, (ReleaseBody,)),
    ):
        schema = {"anyOf": [{"$ref": _SCHEMAS + kind.__name__} for kind in kinds]}
        described = {"required": True, "content": {"application/json": {"schema": schema}}}
        app.post(path, openapi_extra={"requestBody": described})(route)
        bodies += kinds
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in bodies], ref_template=_SCHEMAS + "{model}"
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]

    for kind in (HexinferError, HTTPException, Exception):
        app.add_exception_handler(kind, _error_response)
    if settings.api_keys:
        app.add_middleware(RequireKey, keys=settings.api_keys)
    else:
        app.add_middleware(RefuseForeignPages, allowed=settings.allowed_origins)
    if origins := settings.allowed_origins:
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    return app


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: /openapi.json lists the routes."
        return ApiError(error.status_code, message).response(error.headers)
    return ApiError.of(error).response()
