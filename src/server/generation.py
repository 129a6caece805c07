"""Running jobs: admission, and gathering what the engine sends. All of it is on the event loop."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

from ..domain import OutputDelta
from ..engine import AsyncEngine
from .http.errors import ApiError, shut_down
from .http.pacing import Pacer
from .job import Job
from .metrics import CompletionTimes, Metrics
from .openai.schema import JsonObject
from .settings import ServerSettings

_log = logging.getLogger("hexinfer")


class Dispatcher:
    """Counts the answers under way, and turns away what would overfill the queue."""

    def __init__(self, engine: AsyncEngine, metrics: Metrics, settings: ServerSettings) -> None:
        self.engine, self.metrics = engine, metrics
        self.max_buffered = settings.max_buffered_tokens
        self.pacer = Pacer(settings.max_stream_delay)
        self._capacity = engine.engine.plan.limits.sequences + settings.max_queue_length
        self._taken = 0
        self._failure_logged = False

    def check_health(self) -> None:
        if self.engine.failure is not None:
            raise self.engine_failed()

    def engine_failed(self) -> ApiError:
        if not self._failure_logged:
            self._failure_logged = True
            _log.error("The engine failed.", exc_info=self.engine.failure)
        return ApiError(503, "The engine has failed, and the server must be restarted.")

    def take(self, places: int) -> None:
        if places > self._capacity:
            raise ApiError(
                400,
                f"The request asks for {places} answers, and the server holds {self._capacity}. "
                "Split it, or raise --max-queue-length.",
            )
        if self._taken + places > self._capacity:
            raise ApiError(429, "The queue is full. Try again, or raise --max-queue-length.")
        self._taken += places

    def release(self, places: int) -> None:
        self._taken -= places


class Generation:
    """A job in the engine. It never waits for its reader: deltas pile up, to a limit."""

    def __init__(self, job: Job, dispatcher: Dispatcher, arrived: float) -> None:
        self._job, self._dispatcher, self._metrics = job, dispatcher, dispatcher.metrics
        self._times = [CompletionTimes(arrived) for _ in job.writers]
        self._cached = [0] * len(job.requests)
        self._deltas: list[tuple[int, OutputDelta]] = []
        self._aborts: list[Callable[[], None]] = []
        self._ready = asyncio.Event()
        self._error: ApiError | None = None
        self._unfinished = 0
        # In tokens and log-probabilities: those in `_deltas`, and those last taken.
        self._buffered = self._being_sent = 0

    def start(self) -> None:
        """Call `stop` afterwards, whatever happens."""
        self._dispatcher.check_health()
        self._dispatcher.take(len(self._times))
        self._unfinished = len(self._times)
        for place, request in enumerate(self._job.requests):
            receive = functools.partial(self._receive, place)
            self._aborts.append(self._dispatcher.engine.submit(request, receive))

    def stop(self, error: ApiError | None = None) -> None:
        """Frees whatever is unfinished."""
        if self._unfinished:
            for abort in self._aborts:
                abort()
            self._job.abandon()
            self._metrics.ended["error" if error else "abort"].inc(self._unfinished)
            self._dispatcher.release(self._unfinished)
            self._unfinished = 0
            self._error = error or ApiError(499, "The client has gone.")
            self._ready.set()

    async def take(self) -> list[tuple[int, OutputDelta]]:
        """New deltas with their choices' indices: as they come if streaming, else all at once.

        Returns none at the end.
        """
        streaming, self._being_sent = self._job.body.stream, 0
        while self._unfinished and not (streaming and self._deltas):
            self._ready.clear()
            try:
                await self._ready.wait()
            except asyncio.CancelledError:  # the listener's way to end a drain
                self.stop(shut_down())
        if self._error and not (streaming and self._deltas):
            raise self._error
        deltas, self._deltas = self._deltas, []
        self._being_sent, self._buffered = self._buffered, 0
        return deltas

    def usage(self) -> JsonObject:
        prompt = sum(len(request.token_ids) for request in self._job.requests)
        answers = sum(times.tokens for times in self._times) if self._job.counts_completions else 0
        return usage(prompt, answers) | {
            "prompt_tokens_details": {"cached_tokens": sum(self._cached)}
        }

    def _receive(self, place: int, item: OutputDelta | BaseException) -> None:
        if not self._unfinished:
            return
        if isinstance(item, BaseException):
            self.stop(self._dispatcher.engine_failed())
        elif item.finish_reason == "error":
            # A filter that rules out every token is the request's own doing.
            status = 400 if self._job.requests[place].filter else 500
            which = f"Prompt {place}: " if len(self._job.requests) > 1 else ""
            self.stop(ApiError(status, f"{which}{item.stop_reason}"))
        elif self._buffered + self._being_sent >= self._dispatcher.max_buffered:
            self.stop(self._overflow())
        else:
            self._accept(place, item)

    def _overflow(self) -> ApiError:
        cure = "Read the stream as it comes" if self._job.body.stream else "Stream the response"
        return ApiError(
            400,
            f"Over {self._dispatcher.max_buffered} tokens and log-probabilities wait to be sent. "
            f"{cure}, ask for less, or raise --max-buffered-tokens.",
        )

    def _accept(self, place: int, delta: OutputDelta) -> None:
        body, metrics = self._job.body, self._metrics
        choice = place * body.n + delta.index
        times, prompt = self._times[choice], len(self._job.requests[place].token_ids)
        if not (times.tokens or delta.index):
            self._cached[place] = delta.num_cached_tokens
            metrics.prompt_tokens.inc(prompt)
        metrics.note_token(times, time.monotonic())
        self._deltas.append((choice, delta))
        self._buffered += len(delta.logprobs[0]) if delta.logprobs else 1
        if delta.finish_reason:
            metrics.note_end(times, delta.finish_reason, delta.scheduled_at, prompt)
            self._dispatcher.release(1)
            self._unfinished -= 1
        if delta.finished:
            metrics.note_request(times.tokens)
        if not self._unfinished or (body.stream and times.tokens == 1):
            self._ready.set()
        elif body.stream:
            self._dispatcher.pacer.wake(self._ready)


def usage(prompt: int, answers: int) -> JsonObject:
    return {"prompt_tokens": prompt, "completion_tokens": answers, "total_tokens": prompt + answers}
