"""The ASGI application: which route answers which path, and what guards them."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Sequence

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.types import ASGIApp, Lifespan

from ..domain import Plan
from ..domain.requests.pooling import cannot
from ..engine import AsyncEngine, Engine
from ..engine.pooling.core import PoolingEngine
from .anthropic.messages import count_tokens, messages_job
from .anthropic.schema import CountTokensBody, MessagesBody
from .http.application import add_operator_routes, guarded
from .http.origins import RefuseForeignPages
from .model_cards import ModelCards
from .monitoring.rates import log_rates
from .openai.chat import chat_job
from .openai.completions import completion_job
from .openai.responses.job import responses_job
from .openai.responses.schema import ResponsesBody
from .openai.schema import ChatBody, CompletionBody, DetokenizeBody, TokenizeChat, TokenizeText
from .openai.tokens import detokenize, tokenize, tokenize_text
from .page.routes import add_page_routes, model_description
from .pooling.answers import embeddings_job, rerank_job, score_job
from .pooling.routes import PoolingRoutes
from .pooling.schema import EmbeddingBody, RerankBody, ScoreBody
from .routes import Route, Routes
from .schema import Body, ReleaseBody
from .settings import EMBEDDINGS_PATH, GENERATING_PATHS, RERANK_PATHS, SCORE_PATHS, ServerSettings

_SCHEMAS = "#/components/schemas/"


def driven(engine: Engine | PoolingEngine) -> AsyncEngine | PoolingEngine:
    """What `build_app` takes. Closing it closes the engine."""
    return AsyncEngine(engine) if isinstance(engine, Engine) else engine


def build_app(engine: AsyncEngine | PoolingEngine, settings: ServerSettings) -> ASGIApp:
    if isinstance(engine, PoolingEngine):
        return _pooling_app(engine, settings)
    routes, plan = Routes(engine, settings), engine.engine.plan

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        rates = asyncio.create_task(log_rates(engine, routes.metrics, settings.log_stats_interval))
        with contextlib.closing(routes):
            yield
        rates.cancel()

    app = _application(routes, plan, settings, lifespan)
    add_page_routes(app, model_description(engine.engine, settings))
    _refuse(app, [EMBEDDINGS_PATH], plan, "embed text")
    _refuse(app, [*SCORE_PATHS, *RERANK_PATHS], plan, "score pairs of texts")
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
    return _guarded(app, routes, settings)


def _pooling_app(engine: PoolingEngine, settings: ServerSettings) -> ASGIApp:
    routes = PoolingRoutes(engine, settings)

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with contextlib.closing(routes):
            yield

    app = _application(routes, engine.plan, settings, lifespan)
    _refuse(app, [*GENERATING_PATHS, "/v1/messages/count_tokens"], engine.plan, "generate text")
    _refuse(app, ["/page/model"], engine.plan, "chat", "GET")
    _add_posts(
        app,
        (EMBEDDINGS_PATH, routes.pooling(EmbeddingBody, embeddings_job), [EmbeddingBody]),
        *((path, routes.pooling(ScoreBody, score_job), [ScoreBody]) for path in SCORE_PATHS),
        *((path, routes.pooling(RerankBody, rerank_job), [RerankBody]) for path in RERANK_PATHS),
        ("/tokenize", routes.answering(tokenize_text), [TokenizeText]),
        ("/detokenize", routes.answering(detokenize), [DetokenizeBody]),
    )
    return _guarded(app, routes, settings)


def _application(
    routes: Routes | PoolingRoutes,
    plan: Plan,
    settings: ServerSettings,
    lifespan: Lifespan[FastAPI],
) -> FastAPI:
    app = FastAPI(
        title="hexinfer",
        version="1",
        docs_url=None,
        redoc_url=None,
        lifespan=lifespan,
        servers=[{"url": settings.root_path}] if settings.root_path else None,
    )

    async def metrics() -> bytes:
        return routes.metrics.render()

    add_operator_routes(app, routes.health, metrics)
    cards = ModelCards(settings, plan.max_model_len)
    app.get("/v1/models")(cards.models)
    app.get("/v1/models/{name:path}")(cards.model)
    return app


def _guarded(app: FastAPI, routes: Routes | PoolingRoutes, settings: ServerSettings) -> ASGIApp:
    origins = settings.allowed_origins
    if not settings.api_keys:
        app.add_middleware(RefuseForeignPages, allowed=origins)
    return guarded(app, routes.metrics.registry, settings.api_keys, settings.root_path, origins)


def _refuse(
    app: FastAPI, paths: Sequence[str], plan: Plan, wish: str, method: str = "POST"
) -> None:
    async def refuse() -> None:
        raise cannot(plan.model, wish)

    for path in paths:
        app.add_api_route(path, refuse, methods=[method], include_in_schema=False)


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
