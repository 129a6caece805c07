"""Following grammars beside the steps, so that a slow one does not hold up the batch."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ...domain.errors import RequestError
from ...domain.requests.outputs import OutputDelta, TokenLogprobs
from ...ports import GrammarCompiler, Matcher
from .completion import Completion

NewToken = tuple[Completion, Matcher, int, TokenLogprobs | None]
_Job = Future[list[RequestError | None]]
# Seconds that a step waits for its masks. Most take far less, and so miss no step.
_PATIENCE = 0.01


class GrammarWorkers:
    """A completion is paused, and a worker has its matcher, until `finished` yields it.

    A job costs more than most masks do, so the answers whose masks have been on time share one.
    The others have a job for each call or request.
    """

    def __init__(self, grammars: GrammarCompiler | None, threads: int) -> None:
        self._grammars, self._threads = grammars, threads
        self._pool, self._process = self._new_pool(), os.getpid()
        self._jobs: dict[_Job, Sequence[NewToken]] = {}

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def submit(self, tokens: Sequence[NewToken]) -> None:
        assert self._grammars
        batches: dict[object, list[NewToken]] = {}
        for new in tokens:
            completion = new[0]
            completion.paused = True
            apart = len(completion.tokens) < completion.masks_apart_until
            batches.setdefault(completion.first_filter if apart else None, []).append(new)
        pool, advance = self._own_pool(), self._grammars.advance
        jobs = {
            pool.submit(advance, [new[1:3] for new in batch]): batch for batch in batches.values()
        }
        self._jobs |= jobs
        for job in wait(jobs, _PATIENCE).not_done:
            for completion, *_ in jobs[job]:
                completion.note_late_mask()

    def attempt(self, work: Callable[[], None]) -> bool:
        """Whether work on a copy of a matcher succeeds in the time that a step can spare."""
        try:
            self._own_pool().submit(work).result(_PATIENCE)
        except (TimeoutError, RequestError):
            return False
        return True

    def wait(self) -> bool:
        """For a step with nothing to run. Returns whether there was anything to wait for."""
        wait(self._jobs, _PATIENCE, FIRST_COMPLETED)
        return self.busy

    def finished(self) -> Iterator[tuple[Completion, OutputDelta]]:
        for job in [job for job in self._jobs if job.done()]:
            for new, refusal in zip(self._jobs.pop(job), job.result(), strict=True):
                completion, _, token, logprobs = new
                completion.paused = False
                if not completion.finished:  # aborted meanwhile
                    yield completion, completion.accept(token, logprobs, refusal or True)

    def forget(self) -> None:
        self._jobs.clear()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    def _own_pool(self) -> ThreadPoolExecutor:
        if self._process != os.getpid():  # threads do not survive a fork
            self._pool, self._process = self._new_pool(), os.getpid()
        return self._pool

    def _new_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads, "hexinfer-mask")
