"""The order of a step's work, and how far the device runs ahead of the host."""

import itertools
import time
from collections import deque
from collections.abc import Sequence

from ..domain.planning.plan import Plan
from ..domain.requests.outputs import OutputDelta
from ..domain.scheduling.scheduler import Chunk, Scheduler
from ..ports import NO_TOKEN
from .kv_transfer.blocks import TransferBlocks
from .requests.completion import Completion
from .requests.grammar_workers import GrammarWorkers, NewToken
from .runner.model_runner import LaunchedStep, Runner
from .speculation.drafter import Drafter

# Seconds that a step with nothing to run waits for a transfer.
_PATIENCE = 0.005
Accepted = list[tuple[Completion, OutputDelta]]


class StepLoop:
    """A step's model is launched, then the step before is collected, and then it is sampled.

    The model takes its tokens from the device. While it runs, the host reads them too, and brings
    the penalties and masks up to date.
    """

    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler[Completion],
        drafter: Drafter,
        grammar_workers: GrammarWorkers,
        transfer_blocks: TransferBlocks,
    ) -> None:
        self._scheduler, self._drafter, self._workers = scheduler, drafter, grammar_workers
        self._transfer_blocks = transfer_blocks
        self._stages, self._has_state = plan.stage.count, bool(plan.cache_groups.slot)
        self._launched: deque[LaunchedStep] = deque()

    def step(self, runner: Runner, *, may_rest: bool) -> Accepted:
        """With `may_rest`, a step that has nothing to run waits a little for other threads."""
        chunks = self._scheduler.schedule()
        for chunk in chunks:
            if not chunk.sequence.scheduled_at:
                chunk.sequence.scheduled_at = time.monotonic()
        before = self._launched[-1] if self._launched else None
        wait = self._draft(chunks, before)
        launched = runner.launch(chunks, before, wait=wait) if chunks else None
        deltas: Accepted = []
        if before and (not launched or len(self._launched) + 1 >= self._stages):
            self._collect(self._launched.popleft(), deltas)
        if launched:
            runner.sample(launched)
            if self._workers.busy:
                self._take_back_late(launched)
        self._transfer_blocks.start_fetches()
        if may_rest and not (launched or before or self._workers.wait()):
            self._transfer_blocks.settle(_PATIENCE)
        if launched and launched.sample_rows is None:
            self._collect(launched, deltas)
            if before is None:
                self._drafter.note_time()
        elif launched:
            self._launched.append(launched)
        if self._workers.busy:
            deltas += self._workers.finished()
        return deltas

    def reset(self) -> None:
        self._launched.clear()
        self._workers.forget()
        self._scheduler.reset()
        self._drafter.reset()

    def _draft(self, chunks: list[Chunk[Completion]], before: LaunchedStep | None) -> bool:
        """Adds draft tokens. Returns whether no step may run ahead of this one."""
        if self._stages == 1:
            # A row whose mask is late is taken back, and a recurrent state cannot be.
            fixed = self._has_state and any(chunk.sequence.matcher for chunk in chunks)
            return self._drafter.add_drafts(chunks) or fixed
        if wait := not before and self._holds_everyone(chunks):
            self._drafter.add_drafts(chunks)
        return wait

    def _holds_everyone(self, chunks: Sequence[Chunk[Completion]]) -> bool:
        """Then a pipeline has nothing else to run, and can wait for a step with drafts."""
        sampling = sum(chunk.samples for chunk in chunks)
        return sampling == len(self._scheduler.running) and not self._scheduler.waiting

    def _take_back_late(self, step: LaunchedStep) -> None:
        rows = itertools.chain(*step.groups)
        step.taken_back = {row.completion for row in rows if row.completion.paused}
        for completion in step.taken_back:
            self._scheduler.take_back(completion)

    def _collect(self, step: LaunchedStep, deltas: Accepted) -> None:
        structured: list[NewToken] = []
        for wait in step.results:
            for (completion, _, position, _, target, draft_token), token, logprobs in wait():
                if completion.finished or completion in step.taken_back:
                    continue
                if draft_token != NO_TOKEN:
                    if not completion.confirms(draft_token, position):
                        continue
                    self._drafter.accepted += 1
                if token != NO_TOKEN:
                    if target != NO_TOKEN:
                        if completion.prompt_logprobs is not None:
                            completion.prompt_logprobs.append(logprobs)
                        continue
                    if completion.export is not None:
                        self._transfer_blocks.export(completion)
                    if completion.filter and (matcher := completion.matcher_to_advance(token)):
                        structured.append((completion, matcher, token, logprobs))
                        continue
                deltas.append((completion, completion.accept(token, logprobs)))
        if structured:
            self._workers.submit(structured)
            deltas += self._workers.finished()
