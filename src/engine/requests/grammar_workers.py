"""Following grammars beside the steps, so that a slow one holds up only its own answers."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from ...domain.errors import RequestError
from ...domain.requests.outputs import OutputDelta, TokenLogprobs
from .completion import Completion

NewToken = tuple[Completion, int, TokenLogprobs | None]
_Accepted = list[tuple[Completion, OutputDelta]]
# Seconds that a step waits for its masks. Most take far less, and so miss no step.
_PATIENCE = 0.01


class GrammarWorkers:
    """A completion is paused, and belongs to a worker, from `submit` until `finished` yields it."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._pool, self._process = self._new_pool(), os.getpid()
        self._jobs: list[Future[_Accepted]] = []

    def submit(self, tokens: Sequence[NewToken]) -> None:
        if not tokens:
            return
        # One job for a request, so that a large `n` or many prompts do not take every core.
        requests: dict[object, list[NewToken]] = {}
        for new in tokens:
            new[0].paused = True
            requests.setdefault(new[0].group, []).append(new)
        jobs = [self._own_pool().submit(_accept, each) for each in requests.values()]
        self._jobs += jobs
        wait(jobs, _PATIENCE)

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
        return bool(self._jobs)

    def finished(self) -> Iterator[tuple[Completion, OutputDelta]]:
        for job in [job for job in self._jobs if job.done()]:
            self._jobs.remove(job)
            for completion, delta in job.result():
                completion.paused = False
                yield completion, delta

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


def _accept(tokens: Sequence[NewToken]) -> _Accepted:
    return [
        (completion, completion.accept(token, logprobs))
        for completion, token, logprobs in tokens
        if not completion.finished  # aborted meanwhile
    ]
