"""The routes. Whatever takes time in proportion to a request's size runs off the event loop."""

import asyncio
import functools
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response

from ..engine import AsyncEngine
from .generation import Dispatcher, Generation
from .http.auth import owner_of
from .http.bodies import checked_body, parse_json, read_bytes
from .http.client import Client
from .http.errors import ApiError, json_response
from .job import Job
from .metrics import Metrics
from .openai.chat import chat_job
from .openai.completions import completion_job
from .openai.kv_transfer import need_transfer, transferring_job
from .openai.prompts import PromptReader, sampling_defaults
from .openai.schema import ChatBody, CompletionBody, JsonObject, ReleaseBody
from .openai.streaming import GenerationResponse
from .openai.tokens import detokenize, tokenize
from .settings import ServerSettings

T = TypeVar("T")
_SMALL_BODY = 1 << 15
_FILTER_HINT = re.compile(
    rb'"(response_format|structured_outputs|guided_|tool_choice|strict|bad_words)'
)


class Routes:
    def __init__(self, engine: AsyncEngine, settings: ServerSettings) -> None:
        self._engine, self._settings = engine.engine, settings
        self._defaults = sampling_defaults(engine.engine, settings)
        self._metrics = Metrics(engine, settings.names[0])
        self._dispatcher = Dispatcher(engine, self._metrics, settings)
        self._started = int(time.time())
        # Separate workers, so that a plain request never waits behind a huge one or a grammar.
        self._workers = {
            lane: ThreadPoolExecutor(count, f"hexinfer-{lane}")
            for lane, count in (("small", 2), ("large", 2), ("grammar", 4))
        }

    def close(self) -> None:
        for workers in self._workers.values():
            workers.shutdown(wait=False, cancel_futures=True)

    async def chat_completions(self, request: Request) -> Response:
        return await self._generate(
            request,
            lambda values, reader: chat_job(checked_body(ChatBody, values, self._settings), reader),
        )

    async def completions(self, request: Request) -> Response:
        return await self._generate(
            request,
            lambda values, reader: completion_job(
                checked_body(CompletionBody, values, self._settings), reader
            ),
        )

    async def tokenize(self, request: Request) -> Response:
        return await self._read(request, lambda *given: json_response(tokenize(*given)))

    async def detokenize(self, request: Request) -> Response:
        return await self._read(request, lambda *given: json_response(detokenize(*given)))

    async def release(self, request: Request) -> Response:
        # It takes no place in the queue: a full server needs its blocks back the most.
        values = parse_json(await read_bytes(request, _SMALL_BODY))
        params = checked_body(ReleaseBody, values, self._settings).kv_transfer_params
        transfer = need_transfer(self._engine.kv_transfer)
        transfer.release(params.model_dump(), owner=owner_of(request.scope))
        return json_response({})

    async def models(self) -> Response:
        cards = [self._card(name) for name in self._settings.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, name: str) -> Response:
        if name not in self._settings.names:
            raise ApiError(404, "There is no such model. /v1/models lists them.", "model")
        return json_response(self._card(name))

    async def health(self) -> Response:
        self._dispatcher.check_health()
        return Response()

    async def metrics(self) -> Response:
        return Response(self._metrics.render(), media_type="text/plain; version=0.0.4")

    def _card(self, name: str) -> JsonObject:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "hexinfer",
            "root": self._settings.model,
            "max_model_len": self._engine.plan.max_model_len,
        }

    async def _generate(
        self, request: Request, make_job: Callable[[JsonObject, PromptReader], Job]
    ) -> Response:
        arrived = time.monotonic()
        job = await self._read(request, functools.partial(transferring_job, make_job))
        return GenerationResponse(job, Generation(job, self._dispatcher, arrived))

    async def _read(self, request: Request, use: Callable[[JsonObject, PromptReader], T]) -> T:
        raw = await read_bytes(request, self._settings.max_body_bytes)
        lane = "large" if len(raw) > _SMALL_BODY else "small"
        if lane == "small" and _FILTER_HINT.search(raw):
            lane = "grammar"
        client = Client(owner_of(request.scope))
        reader = PromptReader(self._engine, self._settings, self._defaults, client)
        # A request that waits for a worker holds a place in the queue too.
        self._dispatcher.take(1)
        try:
            with client.watched(request.receive):
                return await asyncio.get_running_loop().run_in_executor(
                    self._workers[lane], lambda: use(parse_json(raw), reader)
                )
        finally:
            self._dispatcher.release(1)
