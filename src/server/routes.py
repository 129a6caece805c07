"""The routes. Whatever takes time in proportion to a request's size runs off the event loop."""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response

from ..engine import AsyncEngine
from ..engine.requests.chat_template import ChatTemplate
from ..models.lora.adapter import Lora
from .generation import Dispatcher, Generation
from .http.auth import owner_of
from .http.bodies import SMALL_BODY, checked_body, parse_json, read_bytes
from .http.client import Client
from .http.errors import ApiError, json_response
from .job import Job
from .kv_transfer import need_transfer, transferring_job
from .monitoring.metrics import Metrics
from .monitoring.prefix_misses import Comparison
from .monitoring.requests import request_log
from .openai.responses.store import ResponseStore
from .prompts import PromptReader, sampling_defaults
from .schema import Body, JsonObject, ReleaseBody
from .settings import ServerSettings
from .streaming import GenerationResponse

T = TypeVar("T")
B = TypeVar("B", bound=Body)
Route = Callable[[Request], Awaitable[Response]]
_FILTER_HINT = re.compile(
    rb'"(response_format|structured_outputs|guided_|tools|format|output_format|bad_words'
    rb"|previous_response_id|item_reference)"
)
_IMAGE_HINT = re.compile(rb'"(image|image_url|input_image)"')


class Routes:
    def __init__(self, engine: AsyncEngine, settings: ServerSettings) -> None:
        self._engine, self._settings = engine.engine, settings
        self.metrics = Metrics(engine, settings.names[0])
        self.store = ResponseStore(settings.max_store_bytes)
        self._defaults = sampling_defaults(engine.engine, settings)
        self._dispatcher = Dispatcher(engine, self.metrics, settings)
        self._loras: dict[str | None, Lora] = {
            each.lora_name: engine.engine.load_lora(each) for each in settings.lora_modules
        }
        self._template = None
        if tokenizer := engine.engine.tokenizer:
            parsers = (settings.tool_call_parser, settings.reasoning_parser)
            self._template = ChatTemplate(tokenizer, settings.chat_template, *parsers)
            request_log.info("%s", self._template.format)
        # Separate workers, so that a plain request never waits behind a huge one, a grammar or
        # an image's host.
        self._workers = {
            lane: ThreadPoolExecutor(count, f"hexinfer-{lane}")
            for lane, count in (("small", 2), ("large", 2), ("grammar", 4), ("images", 4))
        }

    def close(self) -> None:
        for workers in self._workers.values():
            workers.shutdown(wait=False, cancel_futures=True)

    def generating(self, kind: type[B], make_job: Callable[[B, PromptReader], Job]) -> Route:
        def checked_job(values: JsonObject, reader: PromptReader) -> Job:
            return make_job(checked_body(kind, values, self._settings), reader)

        def prepare(values: JsonObject, reader: PromptReader) -> tuple[Job, Comparison | None]:
            job, history = transferring_job(checked_job, values, reader), self._dispatcher.history
            wanted = len(job.requests) == 1 and request_log.isEnabledFor(logging.INFO)
            return job, history.compare(job.requests[0], reader) if history and wanted else None

        async def generate(request: Request) -> Response:
            arrived = time.monotonic()
            job, comparison = await self._read(request, prepare)
            generation = Generation(job, self._dispatcher, arrived, comparison)
            return GenerationResponse(job, generation, self._settings.keep_alive_interval)

        return generate

    def answering(self, answer: Callable[[JsonObject, PromptReader], JsonObject]) -> Route:
        async def respond(request: Request) -> Response:
            return await self._read(request, lambda *given: json_response(answer(*given)))

        return respond

    async def release(self, request: Request) -> Response:
        # It takes no place in the queue: a full server needs its blocks back the most.
        values = parse_json(await read_bytes(request, SMALL_BODY))
        params = checked_body(ReleaseBody, values, self._settings).kv_transfer_params
        transfer = need_transfer(self._engine.kv_transfer)
        transfer.release(params.model_dump(), owner=owner_of(request.scope))
        return json_response({})

    async def get_response(self, request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise ApiError(
                400, "stream: a stored response is not streamed. Leave it out.", "stream"
            )
        stored = self.store.get(owner_of(request.scope), response_id)
        return Response(stored.response, media_type="application/json")

    async def delete_response(self, request: Request, response_id: str) -> Response:
        self.store.delete(owner_of(request.scope), response_id)
        return json_response({"id": response_id, "object": "response.deleted", "deleted": True})

    async def health(self) -> Response:
        self._dispatcher.check_health()
        return Response()

    async def _read(self, request: Request, use: Callable[[JsonObject, PromptReader], T]) -> T:
        raw = await read_bytes(request, self._settings.max_body_bytes)
        lane = "large" if len(raw) > SMALL_BODY else "small"
        if lane == "small" and _FILTER_HINT.search(raw):
            lane = "grammar"
        if self._engine.plan.model.vision and _IMAGE_HINT.search(raw):
            lane = "images"
        client = Client(owner_of(request.scope))
        reader = PromptReader(
            self._engine, self._settings, self._defaults, self._template, client, self._loras
        )
        # A request that waits for a worker holds a place in the queue too.
        self._dispatcher.take(1)
        try:
            with client.watched(request.receive):
                return await asyncio.get_running_loop().run_in_executor(
                    self._workers[lane], lambda: use(parse_json(raw), reader)
                )
        finally:
            self._dispatcher.release(1)
