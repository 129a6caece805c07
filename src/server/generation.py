"""Running jobs: admission, and gathering what the engine sends. All of it is on the event loop."""

import asyncio
import functools
import logging
import time
from collections.abc import Callable

from ..domain import OutputDelta
from ..engine import AsyncEngine
from .http.errors import ApiError, client_gone, engine_failed, queue_full, shut_down
from .http.pacing import Pacer
from .job import Deltas, Job, Usage
from .monitoring.metrics import CompletionTimes, Metrics
from .monitoring.prefix_misses import Comparison, PromptHistory
from .settings import ServerSettings

_log = logging.getLogger("hexinfer")


class Dispatcher:
    """Counts the answers under way, and turns away what would overfill the queue."""

    def __init__(self, engine: AsyncEngine, metrics: Metrics, settings: ServerSettings) -> None:
        self.engine, self.metrics = engine, metrics
        self.max_buffered = settings.max_buffered_tokens
        self.pacer = Pacer(settings.max_stream_delay)
        plan = engine.engine.plan
        self.history = PromptHistory(plan) if plan.options.enable_prefix_caching else None
        self._capacity = plan.limits.sequences + settings.max_queue_length
        self._taken = 0
        self._failure_logged = False

    def check_health(self) -> None:
        if self.engine.failure is not None:
            raise self.engine_failed()

    def engine_failed(self) -> ApiError:
        if not self._failure_logged:
            self._failure_logged = True
            _log.error("The engine failed.", exc_info=self.engine.failure)
        return engine_failed(self.engine.failure)

    def take(self, places: int) -> None:
        if places > self._capacity:
            raise ApiError(
                400,
                f"The request asks for {places} answers, and the server holds {self._capacity}. "
                "Split it, or raise --max-queue-length.",
            )
        if self._taken + places > self._capacity:
            raise queue_full()
        self._taken += places

    def release(self, places: int) -> None:
        self._taken -= places


class Generation:
    """A job in the engine. It never waits for its reader: deltas pile up, to a limit."""

    def __init__(
        self, job: Job, dispatcher: Dispatcher, arrived: float, comparison: Comparison | None
    ) -> None:
        self._job, self._dispatcher, self._metrics = job, dispatcher, dispatcher.metrics
        self._times = [CompletionTimes(arrived) for _ in range(len(job.requests) * job.n)]
        self._prompt_tokens = sum(len(request.token_ids) for request in job.requests)
        self._comparison, self._prefix_miss = comparison, ""
        self._finish_reasons: set[str] = set()
        self._tokens = self._cached = 0
        self._deltas: list[tuple[int, OutputDelta]] = []
        self._aborts: list[Callable[[], None]] = []
        self._ready = asyncio.Event()
        self._error: ApiError | None = None
        self._unfinished = 0
        self._woken = False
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
            self._finish_reasons.add(reason := "error" if error else "abort")
            self._metrics.ended[reason].inc(self._unfinished)
            self._dispatcher.release(self._unfinished)
            self._unfinished = 0
            self._error = error or client_gone()
            self._ready.set()

    @property
    def drained(self) -> bool:
        """Whether it has ended well, and all of it has been taken."""
        return not (self._unfinished or self._deltas or self._error)

    def wake(self) -> None:
        """Makes a stream's `take` return, even with nothing."""
        self._woken = True
        self._ready.set()

    async def take(self) -> Deltas:
        """New deltas: as they come if streaming, else all at once."""
        streaming, self._being_sent = self._job.body.stream, 0
        while self._unfinished and not (streaming and (self._deltas or self._woken)):
            self._ready.clear()
            try:
                await self._ready.wait()
            except asyncio.CancelledError:  # the listener's way to end a drain
                self.stop(shut_down())
        if self._error and not (streaming and self._deltas):
            raise self._error
        deltas, self._deltas, self._woken = self._deltas, [], False
        self._being_sent, self._buffered = self._buffered, 0
        return deltas

    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._cached, self._tokens * self._job.counts_completions)

    def summary(self) -> dict[str, object]:
        """For the request's line in the log."""
        notes: dict[str, object] = self.usage()._asdict()
        if waits := [times.first - times.arrived for times in self._times if times.tokens]:
            notes["first_token"] = f"{min(waits):.3f}s"
        notes["finish"] = ",".join(sorted(self._finish_reasons)) or "refused"
        return notes | ({"prefix_miss": f'"{self._prefix_miss}"'} if self._prefix_miss else {})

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
        choice = place * self._job.n + delta.index
        times, prompt = self._times[choice], len(self._job.requests[place].token_ids)
        if not (times.tokens or delta.index):
            self._cached += delta.num_cached_tokens
            metrics.prompt_tokens.inc(prompt)
            if self._comparison and (history := self._dispatcher.history):
                self._prefix_miss = history.computed(self._comparison, self._cached)
        self._tokens += 1
        metrics.note_token(times, time.monotonic())
        self._deltas.append((choice, delta))
        self._buffered += len(delta.logprobs[0]) if delta.logprobs else 1
        if delta.finish_reason:
            self._finish_reasons.add(delta.finish_reason)
            metrics.note_end(times, delta.finish_reason, delta.scheduled_at, prompt)
            self._dispatcher.release(1)
            self._unfinished -= 1
        if delta.finished:
            metrics.note_request(times.tokens)
        if not self._unfinished or (body.stream and times.tokens == 1):
            self._ready.set()
        elif body.stream:
            self._dispatcher.pacer.wake(self._ready)
