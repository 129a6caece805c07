"""Speculative decoding: filling a step's spare rows with draft tokens.

Every position is sampled as it would be without a draft, from the same random number, and a draft
token counts only if it is that very token. So drafts change the speed, and never the answer.
"""

import time
from collections.abc import Sequence

from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk, Scheduler
from ...ports import Tokenizer
from ..requests.completion import Completion
from ..requests.grammar_workers import GrammarWorkers
from .draft import Draft
from .free import ForcedProposer, LookupProposer
from .network import NetworkProposer
from .pricing import Pricing
from .proposer import Proposer, award, lengthen


class Drafter:
    def __init__(
        self,
        plan: Plan,
        scheduler: Scheduler[Completion],
        workers: GrammarWorkers,
        tokenizer: Tokenizer | None,
        network: NetworkProposer | None,
    ) -> None:
        self.drafts = 0
        self.drafted = 0
        self.accepted = 0
        self._config = config = plan.options.speculative_config
        self._scheduler, self._workers, self._network = scheduler, workers, network
        # No more than the output head takes at once.
        self._rows = plan.limits.samples
        self._pricing = network.pricing if network else Pricing(plan)
        self._lookup = LookupProposer(config) if config else None
        self._proposers: list[Proposer] = [
            each for each in (ForcedProposer(tokenizer), self._lookup, network) if each
        ]
        self._launched = (0, 0, 0.0)

    def add_drafts(self, chunks: list[Chunk[Completion]]) -> bool:
        """Lengthens chunks in place. Returns whether the host should see this step's tokens first.

        A draft follows from the last token, so a device that runs ahead has to wait for one.
        """
        if self._lookup is None or not chunks:
            return False
        busy = sum(chunk.end - chunk.start for chunk in chunks)
        room, prices = max(0, self._rows - busy), self._pricing.prices(busy)
        drafts = self._open(chunks) if room else {}
        ready = [draft for index, draft in drafts.items() if draft.start == chunks[index].end]
        self._lookup.begin_step()
        if self._network:
            self._network.begin_step(self._scheduler.running, ready, busy)
        spent = lengthen(ready, self._proposers, prices, room)
        extra = 0
        for index, draft in drafts.items():
            if draft.tokens:
                chunks[index] = self._scheduler.with_draft(chunks[index], draft.tokens)
                self.drafts += bool(chunks[index].draft)
                extra += len(chunks[index].draft)
        self.drafted += extra
        self._pricing.expect(busy, extra, sum(draft.expected for draft in ready), spent)
        in_flight = [draft for index, draft in drafts.items() if draft.start < chunks[index].end]
        wait = bool(extra or spent) or any(award(in_flight, self._proposers, prices))
        # What a grammar or a budget will force is known only once the host has seen this token.
        wait |= any(d.completion.filter and d.completion.filter.may_force for d in drafts.values())
        if self._network:
            wait |= self._network.will_follow(chunks, len(self._scheduler.running))
        self._launched = (busy, extra, time.perf_counter())
        return wait

    def note_time(self) -> None:
        """Call it on collecting the last step, if that had the device to itself."""
        if self._config:
            busy, extra, start = self._launched
            self._pricing.steps[busy].note(busy, extra, time.perf_counter() - start)

    def reset(self) -> None:
        """Forgets every sequence, and every cached prefix."""
        if self._network:
            self._network.reset()

    def close(self) -> None:
        self._network, self._proposers = None, []

    def _open(self, chunks: Sequence[Chunk[Completion]]) -> dict[int, Draft]:
        """By the index of each chunk that may have one."""
        assert self._config
        drafts = {}
        for index, (completion, start, end, samples, _) in enumerate(chunks):
            most = min(self._config.num_speculative_tokens, _max_draft_tokens(completion, end))
            if samples and start >= completion.drafts_from and most > 0:
                drafts[index] = Draft(completion, most, self._workers)
        return drafts


def _max_draft_tokens(completion: Completion, position: int) -> int:
    """A step samples nothing past the answer's end, nor on both sides of `min_tokens`."""
    may_end = completion.prompt_length + completion.params.min_tokens
    return (may_end if position < may_end else completion.max_length) - position - 1
