"""The ASGI application: which route answers which path, and what guards them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.types import ASGIApp

from ..engine import AsyncEngine
from .anthropic.messages import count_tokens, messages_job
from .anthropic.schema import CountTokensBody, MessagesBody
from .http.application import add_operator_routes, guarded
from .http.origins import RefuseForeignPages
from .monitoring.rates import log_rates
from .openai.chat import chat_job
from .openai.completions import completion_job
from .openai.responses.job import responses_job
from .openai.responses.schema import ResponsesBody
from .openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeChat, TokenizeText
from .openai.tokens import detokenize, tokenize
from .page.routes import add_page_routes, model_description
from .routes import Route, Routes
from .schema import Body, ReleaseBody
from .settings import ServerSettings

_SCHEMAS = "#/components/schemas/"


def build_app(engine: AsyncEngine, settings: ServerSettings) -> ASGIApp:
    routes = Routes(engine, settings)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        rates = asyncio.create_task(log_rates(engine, routes.metrics, settings.log_stats_interval))
        with contextlib.closing(routes):
            yield
        rates.cancel()

    app = FastAPI(
        title="hexinfer",
        version="1",
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
        servers=[{"url": settings.root_path}] if settings.root_path else None,
    )
    add_operator_routes(app, routes.health, routes.metrics.render)
    add_page_routes(app, model_description(engine.engine, settings))
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    app.get("/v1/responses/{response_id}")(routes.get_response)
    app.delete("/v1/responses/{response_id}")(routes.delete_response)
    respond = functools.partial(responses_job, routes.store)
    _add_posts(
        app,
        ("/v1/chat/completions", routes.generating(ChatBody, chat_job), [ChatBody]),
        ("/v1/completions", routes.generating(CompletionBody, completion_job), [CompletionBody]),
        ("/v1/responses", routes.generating(ResponsesBody, respond), [ResponsesBody]),
        ("/v1/messages", routes.generating(MessagesBody, messages_job), [MessagesBody]),
        ("/v1/messages/count_tokens", routes.answering(count_tokens), [CountTokensBody]),
        ("/tokenize", routes.answering(tokenize), [TokenizeText, TokenizeChat]),
        ("/detokenize", routes.answering(detokenize), [DetokenizeBody]),
        ("/kv_transfer/release", routes.release, [ReleaseBody]),
    )
    origins = settings.allowed_origins
    if not settings.api_keys:
        app.add_middleware(RefuseForeignPages, allowed=origins)
    return guarded(app, routes.metrics.registry, settings.api_keys, settings.root_path, origins)


def _add_posts(app: FastAPI, *posts: tuple[str, Route, Sequence[type[Body]]]) -> None:
    """The routes parse their own bodies, off the event loop, so FastAPI is told their schemas."""
    for path, route, kinds in posts:
        schema = {"anyOf": [{"$ref": _SCHEMAS + kind.__name__} for kind in kinds]}
        described = {"required": True, "content": {"application/json": {"schema": schema}}}
        app.post(path, openapi_extra={"requestBody": described})(route)
    bodies = [kind for *_, kinds in posts for kind in kinds]
    _, schemas = models_json_schema(
        [(kind, "validation") for kind in bodies], ref_template=_SCHEMAS + "{model}"
    )
    app.openapi()["components"]["schemas"] |= schemas["$defs"]
