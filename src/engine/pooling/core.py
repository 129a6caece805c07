"""The pooling engine: requests take turns to fill each step, on a thread of its own."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import attrs

from ...domain.errors import HexinferError
from ...domain.planning.choices import step_tokens
from ...domain.planning.plan import Plan
from ...ports import Tokenizer
from .reader import PoolingReader, PoolingRequest
from .results import Floats

if TYPE_CHECKING:
    from .runner import PoolingRunner


@attrs.define(eq=False)
class _Job:
    request: PoolingRequest
    rows: Floats
    advance: Callable[[int], None]
    future: Future[Floats] = attrs.Factory(Future)
    taken: int = 0
    """Its sequences that have been given to a step."""

    def end(self, error: BaseException | None = None) -> None:
        import numpy as np

        if self.future.done() or not self.future.set_running_or_notify_cancel():
            return
        if error is None and not np.isfinite(self.rows).all():
            error = HexinferError("The model's output is not finite. Try --dtype float32.")
        if error is None:
            self.future.set_result(self.request.finish(self.rows))
        else:
            self.future.set_exception(error)


class PoolingEngine:
    """Any thread may call any method. `reader` makes the requests."""

    def __init__(self, plan: Plan, runner: PoolingRunner, tokenizer: Tokenizer | None) -> None:
        assert plan.model.pooling
        self.plan, self.tokenizer = plan, tokenizer
        self.reader = PoolingReader(plan.model, plan.model.pooling, plan.max_model_len, tokenizer)
        self.failure: BaseException | None = None
        """What a step last raised, failing the requests that were in it."""
        self.running = 0
        """The sequences in the step that is under way."""
        self._runner: PoolingRunner | None = runner
        self._jobs: deque[_Job] = deque()
        self._lock = threading.Lock()
        self._worker = ThreadPoolExecutor(1, "hexinfer-engine")

    @property
    def waiting(self) -> int:
        with self._lock:
            return sum(len(job.rows) - job.taken for job in self._jobs if not job.future.done())

    def submit(
        self, request: PoolingRequest, advance: Callable[[int], None] = lambda sequences: None
    ) -> Future[Floats]:
        """Cancelling the future drops what is left of the request."""
        import numpy as np

        with self._lock:
            if self._runner is None:
                raise HexinferError("The engine is closed. Build a new one.")
            rows = np.empty((len(request.sequences), self._runner.width), np.float32)
            job = _Job(request, rows, advance)
            if request.sequences:
                self._jobs.append(job)
                self._worker.submit(self._drain, self._runner)
            else:
                job.end()
        return job.future

    def close(self) -> None:
        """Fails the open requests, and releases the weights."""
        with self._lock:
            self._runner = None
            dropped, self._jobs = self._jobs, deque()
        self._worker.shutdown()
        for job in dropped:
            job.end(HexinferError("The engine was closed before this request finished."))

    def _drain(self, runner: PoolingRunner) -> None:
        while step := self._schedule():
            self.running = len(step)
            try:
                rows = runner.run([job.request.sequences[index] for job, index in step])
                for (job, index), row in zip(step, rows, strict=True):
                    job.rows[index] = row
                    job.advance(1)
                    if index + 1 == len(job.rows):
                        job.end()
            except BaseException as error:
                self.failure = error
                for job, _ in step:
                    job.end(error)
            self.running = 0

    def _schedule(self) -> list[tuple[_Job, int]]:
        """The request whose sequence does not fit opens the next step, so none starves."""
        step: list[tuple[_Job, int]] = []
        room = step_tokens(self.plan.options, self.plan.platform)
        with self._lock:
            while self._jobs and len(step) < self.plan.limits.sequences:
                job = self._jobs.popleft()
                if job.future.done():
                    continue
                room -= len(job.request.sequences[job.taken].token_ids)
                if room < 0 and step:
                    self._jobs.appendleft(job)
                    break
                step.append((job, job.taken))
                job.taken += 1
                if job.taken < len(job.rows):
                    self._jobs.append(job)
        return step
