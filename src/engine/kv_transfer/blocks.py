"""Lending cache blocks to transfers that run beside the steps: prompts sent out, or fetched."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial

from ...domain.scheduling.scheduler import Scheduler
from ..requests.completion import Completion


class TransferBlocks:
    """Other threads only post what happened. `settle` applies it, under the engine's lock."""

    def __init__(self, scheduler: Scheduler[Completion]) -> None:
        self.wake: Callable[[], None] = lambda: None
        """Called, on any thread, when there is something to settle."""
        self._scheduler = scheduler
        self._events: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._siblings: dict[Completion, Sequence[Completion]] = {}

    @property
    def waiting(self) -> int:
        """Answers that wait for a fetch: their own, or a sibling's."""
        return len(self._scheduler.parked) + sum(map(len, self._siblings.values()))

    def enqueue(self, completions: Sequence[Completion]) -> None:
        """While a request's first answer fetches, the others wait to share its blocks."""
        first, *others = completions
        end = self._scheduler.transfer_end(first.prompt_length)
        if first.export is not None:
            first.exported = end
        if first.offered:
            first.offered = end
        self._scheduler.add(first)
        if first.fetch is None:
            self._add(others)
        else:
            self._siblings[first] = others

    def start_fetches(self) -> None:
        """Call it once no earlier step is under way: one may still write to reused blocks."""
        arrivals, self._scheduler.arrivals = self._scheduler.arrivals, []
        for completion, first, end in arrivals:
            fetch, completion.fetch = completion.fetch, None
            if fetch is None:  # aborted since
                continue
            if first >= end:
                fetch.decline()
                self._add(self._siblings.pop(completion, ()))
                continue
            hold, blocks = self._scheduler.hold(completion, completion.prompt_length)
            try:
                done = fetch.start(blocks, first, end)
            except Exception:
                self._arrive(completion, hold, None)
            else:
                done.add_done_callback(partial(self._fetched, completion, hold, end))

    def export(self, completion: Completion) -> None:
        """Call it once the answer's prompt is in the cache."""
        export, completion.export = completion.export, None
        completion.exported = None
        # It has computed less if it was preempted meanwhile.
        if export is not None and completion.computed >= completion.prompt_length:
            hold, blocks = self._scheduler.hold(completion, completion.prompt_length)
            export(blocks, partial(self._post, partial(self._scheduler.drop_hold, hold)))

    def forget(self, completion: Completion) -> None:
        self._siblings.pop(completion, None)
        fetch, completion.fetch = completion.fetch, None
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

    def _fetched(self, completion: Completion, hold: int, end: int, done: Future[None]) -> None:
        failed = done.cancelled() or done.exception() is not None
        self._post(partial(self._arrive, completion, hold, None if failed else end))

    def _arrive(self, completion: Completion, hold: int, end: int | None) -> None:
        self._scheduler.drop_hold(hold)
        self._scheduler.resume(completion, end)
        self._add(self._siblings.pop(completion, ()))

    def _add(self, completions: Sequence[Completion]) -> None:
        for completion in completions:
            self._scheduler.add(completion)
