"""Lending cache blocks to transfers that run beside the steps: prompts sent out, or fetched."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ...domain.scheduling.scheduler import Scheduler
from ..requests.completion import Answer


class Handoffs:
    """Other threads only post what happened. `settle` applies it, under the engine's lock."""

    def __init__(self, scheduler: Scheduler[Answer]) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called, on any thread, when there is something to settle."""
        self._scheduler = scheduler
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._siblings: dict[Answer, Sequence[Answer]] = {}

    @property
    def waiting(self) -> int:
        """Answers that wait for a fetch: their own, or a sibling's."""
        return len(self._scheduler.parked) + sum(map(len, self._siblings.values()))

    def enqueue(self, answers: Sequence[Answer]) -> None:
        """While a request's first answer fetches, the others wait to share its blocks."""
        first, *others = answers
        self._scheduler.add(first)
        if first.fetch is None:
            self._add(others)
        else:
            self._siblings[first] = others

    def start_fetches(self) -> None:
        """Call it once no earlier step is under way: one may still write to reused blocks."""
        arrivals, self._scheduler.arrivals = self._scheduler.arrivals, []
        for answer, first, end in arrivals:
            fetch, answer.fetch = answer.fetch, None
            if fetch is None:  # aborted since
                continue
            if first >= end:
                fetch.decline()
                self._add(self._siblings.pop(answer, ()))
                continue
            blocks = tuple(answer.blocks)
            hold = self._scheduler.hold(blocks)
            try:
                done = fetch.start(blocks, first, end)
            except Exception:
                self._arrive(answer, hold, None)
            else:
                done.add_done_callback(partial(self._fetched, answer, hold, end))

    def export(self, answer: Answer) -> None:
        """Call it once the answer's prompt is in the cache."""
        export, answer.export = answer.export, None
        if export is not None:
            blocks = tuple(answer.blocks[: self._scheduler.blocks_for(answer.prompt_length)])
            if answer.computed >= answer.prompt_length:  # else it was preempted meanwhile
                release = partial(self._scheduler.drop_hold, self._scheduler.hold(blocks))
                export(blocks, partial(self._post, release))

    def forget(self, answer: Answer) -> None:
        self._siblings.pop(answer, None)
        fetch, answer.fetch = answer.fetch, None
        if fetch is not None:
            fetch.decline()

    def settle(self, patience: float = 0) -> None:
        """Waits up to `patience` seconds if nothing has happened."""
        if patience:
            with suppress(queue.Empty):
                self._events.get(timeout=patience)()
        while not self._events.empty():
            self._events.get()()

    def _post(self, event: Callable[[], None]) -> None:
        self._events.put(event)
        self.wake()

    def _fetched(self, answer: Answer, hold: int, end: int, done: Future[None]) -> None:
        failed = done.cancelled() or done.exception() is not None
        self._post(partial(self._arrive, answer, hold, None if failed else end))

    def _arrive(self, answer: Answer, hold: int, end: int | None) -> None:
        self._scheduler.drop_hold(hold)
        self._scheduler.resume(answer, end)
        self._add(self._siblings.pop(answer, ()))

    def _add(self, answers: Sequence[Answer]) -> None:
        for answer in answers:
            self._scheduler.add(answer)
