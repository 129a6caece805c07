"""Running a pooling request. What takes time in proportion to its size is off the event loop."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from ...domain import RequestError
from ...engine.pooling.core import PoolingEngine
from ...engine.pooling.results import Floats
from ..http.auth import owner_of
from ..http.bodies import SMALL_BODY, checked_body, parse_json, read_bytes
from ..http.client import Client, disconnection
from ..http.errors import ApiError, client_gone, engine_failed, json_response, queue_full, shut_down
from ..http.json_pieces import next_chunk, pieces
from ..monitoring.metrics import PoolingMetrics
from ..monitoring.requests import notes_of
from ..prompts import TextReader
from ..routes import Route
from ..schema import Body, JsonObject
from ..settings import MAX_PROMPT_TOKENS, ServerSettings
from .answers import PoolingJob, Reading

T = TypeVar("T")
B = TypeVar("B", bound=Body)
_log = logging.getLogger("hexinfer")


class PoolingRoutes:
    def __init__(self, engine: PoolingEngine, settings: ServerSettings) -> None:
        self._engine, self._settings = engine, settings
        self.metrics = PoolingMetrics(engine, settings.names[0])
        self._places = engine.plan.limits.sequences + settings.max_queue_length
        # Separate workers, so that a query never waits behind a corpus.
        self._small, self._large = (ThreadPoolExecutor(2, "hexinfer-reader") for _ in range(2))

    def close(self) -> None:
        for workers in (self._small, self._large):
            workers.shutdown(wait=False, cancel_futures=True)

    async def health(self) -> Response:
        if self._engine.failure is not None:
            raise engine_failed()
        return Response()

    def pooling(self, kind: type[B], make_job: Callable[[B, Reading], PoolingJob]) -> Route:
        def prepare(values: JsonObject, texts: TextReader) -> PoolingJob:
            watch = functools.partial(_check_reading, texts.client)
            reading = Reading(self._engine.reader, self._settings, watch)
            return make_job(checked_body(kind, values, self._settings), reading)

        async def respond(request: Request) -> Response:
            arrived = time.monotonic()
            await self.health()
            job = await self._read(request, prepare)
            with self._place():
                results = await self._results(job, request)
                response = await asyncio.to_thread(lambda: _response(pieces(job.answer(results))))
            notes_of(request.scope).update(inputs=len(results), prompt=job.request.tokens)
            self.metrics.note_end(job.request.tokens, time.monotonic() - arrived)
            return response

        return respond

    def answering(self, answer: Callable[[JsonObject, TextReader], JsonObject]) -> Route:
        async def answered(request: Request) -> Response:
            return json_response(await self._read(request, answer))

        return answered

    async def _read(self, request: Request, use: Callable[[JsonObject, TextReader], T]) -> T:
        raw = await read_bytes(request, self._settings.max_body_bytes)
        texts = TextReader(self._engine, self._settings, Client(owner_of(request.scope)))
        workers = self._large if len(raw) > SMALL_BODY else self._small
        with self._place(), texts.client.watched(request.receive):
            return await asyncio.wrap_future(workers.submit(lambda: use(parse_json(raw), texts)))

    @contextlib.contextmanager
    def _place(self) -> Iterator[None]:
        if not self._places:
            raise queue_full()
        self._places -= 1
        try:
            yield
        except asyncio.CancelledError:  # the listener's way to end a drain
            raise shut_down() from None
        finally:
            self._places += 1

    async def _results(self, job: PoolingJob, request: Request) -> Floats:
        work = asyncio.wrap_future(self._engine.submit(job.request))
        gone = asyncio.create_task(disconnection(request.receive))
        try:
            await asyncio.wait((work, gone), return_when=asyncio.FIRST_COMPLETED)
        finally:
            work.cancel()
            gone.cancel()
        if work.cancelled():
            raise client_gone()
        if error := work.exception():
            _log.error("A request failed.", exc_info=error)
            raise engine_failed() if self._engine.failure else ApiError(500, str(error))
        return work.result()


def _check_reading(client: Client, tokens: int) -> None:
    client.check_present()
    if tokens > MAX_PROMPT_TOKENS:
        raise RequestError(f"The inputs come to over {MAX_PROMPT_TOKENS} tokens. Split them up.")


def _response(texts: Iterator[str]) -> Response:
    """A long answer is written as the client takes it."""
    first, more = next_chunk(texts)

    def chunks() -> Iterator[bytes]:
        chunk = first
        while chunk:
            yield chunk
            chunk, _ = next_chunk(texts)

    kind = "application/json"
    return (
        StreamingResponse(chunks(), media_type=kind) if more else Response(first, media_type=kind)
    )
