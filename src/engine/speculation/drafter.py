"""Speculative decoding: filling a step's spare rows with tokens guessed by prompt lookup.

Every position is sampled as it would be without a draft, from the same random number, and a guess
counts only if it is that very token. So drafts change the speed, and never the answer.
"""

from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk, Scheduler
from ...domain.scheduling.speculation import PromptLookup, worthwhile_chance
from ..requests.completion import Completion

# About how many rows of arithmetic take as long as reading the weights.
_FREE_ROWS_ON_CPUS = 3
_FREE_ROWS_ELSEWHERE = 64
# Once a step has indexed this many tokens, other sequences wait for their first draft.
_INDEXED_PER_STEP = 1 << 15


class Drafter:
    def __init__(self, plan: Plan, scheduler: Scheduler[Completion]) -> None:
        self.drafted = 0
        self.accepted = 0
        self._config = plan.options.speculative_config
        self._scheduler = scheduler
        # No more than the output head takes at once.
        self._rows = plan.limits.samples
        self._free_rows = _FREE_ROWS_ON_CPUS if plan.platform.host_memory else _FREE_ROWS_ELSEWHERE

    def add_drafts(self, chunks: list[Chunk[Completion]]) -> bool:
        """Lengthens chunks in place. Returns whether the host should see this step's tokens first.

        A draft follows from the last token, so a device that runs ahead has to wait for one.
        """
        if self._config is None:
            return False
        busy = sum(chunk.end - chunk.start for chunk in chunks)
        room, least_chance = self._rows - busy, worthwhile_chance(busy, self._free_rows)
        promising, indexed = False, 0
        for index, chunk in enumerate(chunks):
            completion = chunk.sequence
            if room <= 0 or chunk.start < completion.prompt_length or not chunk.samples:
                continue
            if completion.needs_host:  # its edits and masks depend on the tokens before
                continue
            if completion.lookup is None:
                if indexed >= _INDEXED_PER_STEP:
                    continue
                completion.lookup = PromptLookup(completion.tokens, self._config)
                indexed += len(completion.tokens)
            draft = completion.lookup.draft(
                min(room, _max_draft_tokens(completion, chunk.end)), least_chance
            )
            promising = promising or bool(draft)
            if draft and chunk.end == len(completion.tokens):
                chunks[index] = self._scheduler.with_draft(chunk, draft)
                self.drafted += len(chunks[index].draft)
                room -= len(chunks[index].draft)
        return promising


def _max_draft_tokens(completion: Completion, position: int) -> int:
    """A step samples nothing past the answer's end, nor on both sides of `min_tokens`."""
    may_end = completion.prompt_length + completion.params.min_tokens
    return (may_end if position < may_end else completion.max_length) - position - 1
