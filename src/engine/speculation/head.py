"""Draft tokens from an MTP or EAGLE-3 head, whose row takes a hidden state and the token after it.

The target's hidden states last only until its next step, so a head follows a step at once or never.
If it has missed some, as under load or after a fetched prompt, it attends over those that it has.
"""

from collections.abc import Container, Sequence

from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk
from ...ports import Mirror, Program
from ..requests.completion import Completion
from ..runner.bound_model import BoundModel
from .cache import DraftSequence
from .draft import Draft
from .network import HOPE, NetworkProposer
from .proposer import Bid, Proposal


class HeadProposer(NetworkProposer):
    def __init__(
        self, target: Plan, bound: BoundModel, program: Program, plan: Plan, sources: Mirror
    ) -> None:
        """`sources` has each token's row of the target's hidden states, and of the head's own."""
        super().__init__(target, bound, program, plan)
        self._sources, self._zeros = sources, plan.limits.tokens
        self._followed: Sequence[Chunk[Completion]] = ()
        self._firsts: dict[Draft, Proposal] = {}
        # From the last run: the row that drafted a token, and that token's position.
        self._latest: dict[Draft, tuple[int, int]] = {}

    def will_follow(self, chunks: Sequence[Chunk[Completion]], running: int) -> bool:
        prices, cost = self.pricing.prices(running), self._costs[running].plain
        prompts = any(chunk.start < chunk.sequence.prompt_length for chunk in chunks)
        least = HOPE if prompts or self._can_probe(cost) else 0
        gain = sum(max(least, self._chance(each.sequence)) for each in chunks) / len(chunks)
        pays = running * (gain - prices.first_row) > prices.step * cost
        self._followed = list(chunks) if pays and running < self.plan.limits.samples else ()
        return any(chunk.samples for chunk in self._followed)

    def begin_step(
        self, running: Container[Completion], drafts: Sequence[Draft], batch: int
    ) -> None:
        super().begin_step(running, drafts, batch)
        ready = {draft.completion: draft for draft in drafts if self._can_sample(draft)}
        chunks, rows, row = [], list[int](), 0
        for completion, start, end, *_ in self._followed:
            # Rejected rows have no token after them.
            tokens = completion.tokens[start + 1 : end + 1]
            if (
                completion in running
                and tokens
                and (own := self._follow(completion, start, tokens))
            ):
                samples = completion in ready and start + len(tokens) + 1 == ready[completion].start
                chunks.append(Chunk(own, own.settled - len(tokens), own.settled, samples))
                rows += range(row, row + len(tokens))
            row += end - start
        self._followed, self._latest = (), {}
        self._firsts = self._run_on(chunks, ready, rows, own=False)

    def bid(self, draft: Draft) -> Bid:
        if not draft.tokens:
            return Bid(self._firsts[draft].chance) if draft in self._firsts else Bid()
        follows = draft in self._latest and self._latest[draft][1] == draft.end - 1
        return Bid(self._chance(draft.completion)) if follows else Bid()

    def overhead(self, drafts: Sequence[Draft]) -> float:
        """Following the last step gave each draft its first token."""
        return super().overhead(drafts) if drafts[0].tokens else 0

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Proposal | None]:
        if not drafts[0].tokens:
            return [self._firsts[draft] for draft in drafts]
        chunks, rows = [], []
        for draft in drafts:
            own = self._cache.sequences[draft.completion]
            if self._cache.extend(own, self._known(draft.tokens[-1:])):
                chunks.append(Chunk(own, len(own.tokens) - 1, len(own.tokens), True))
                rows.append(self._latest[draft][0])
        found = self._run_on(chunks, {each.completion: each for each in drafts}, rows, own=True)
        return [found.get(draft) for draft in drafts]

    def reset(self) -> None:
        super().reset()
        self._followed, self._firsts, self._latest = (), {}, {}

    def _follow(
        self, completion: Completion, start: int, tokens: list[int]
    ) -> DraftSequence | None:
        """Adds rows for the target's from `start` on."""
        cache = self._cache
        own = cache.sequences.get(completion)
        if own and own.settled + own.skipped > start:  # the target has started again
            cache.release(completion)
            own = None
        if not (own := own or cache.open(completion, start)):
            return None
        del own.tokens[own.settled :]
        own.skipped = start - own.settled
        if not cache.extend(own, self._known(tokens)):
            return None
        cache.settle(own, len(own.tokens))
        return own

    def _run_on(
        self,
        chunks: Sequence[Chunk[DraftSequence]],
        drafts: dict[Completion, Draft],
        rows: Sequence[int],
        *,
        own: bool,
    ) -> dict[Draft, Proposal]:
        if not chunks:
            return {}
        self._sources.host[int(own), : len(rows)] = rows
        self._sources.host[int(not own), : len(rows)] = self._zeros
        self._sources.upload(columns=len(rows))
        self._latest, end = {}, 0
        for sequence, start, stop, samples, _ in chunks:
            end += stop - start
            if samples:
                draft = drafts[sequence.completion]
                self._latest[draft] = (end - 1, draft.end)
        return self._run(chunks, drafts)
