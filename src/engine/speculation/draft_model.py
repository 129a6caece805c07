"""Draft tokens from a smaller model. It runs only when asked, and catches up on what it missed."""

from collections.abc import Sequence

from ...domain.scheduling.scheduler import Chunk
from .cache import DraftSequence
from .draft import Draft
from .network import HOPE, NetworkProposer
from .proposer import Bid, Proposal

# An answer is expected to go on for as many tokens as it has, and at least for these.
_SHORTEST_REST = 64


class DraftModelProposer(NetworkProposer):
    def bid(self, draft: Draft) -> Bid:
        completion, cost = draft.completion, self._costs[self._batch]
        if not (self._cache.has_room(completion, draft.end) and self._can_sample(draft)):
            return Bid()
        sequence = self._cache.sequences.get(completion)
        cached = len(sequence.tokens) if sequence else completion.cache_hits or 0
        catching_up = max(0, draft.end - cached - 1) * cost.plain * cost.row
        if not draft.tokens and self._can_probe(cost.plain + self._batch * catching_up):
            return Bid(max(HOPE, self._chance(completion)))
        # Catching up is paid for once, and serves the rest of the answer.
        rest = max(_SHORTEST_REST, draft.start - completion.prompt_length)
        rest = min(rest, completion.max_length - draft.start)
        return Bid(self._chance(completion), catching_up / rest)

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Proposal | None]:
        chunks, room = [], self.plan.limits.tokens
        for left, draft in zip(reversed(range(len(drafts))), drafts, strict=True):
            if chunk := self._chunk(draft, room - left):
                chunks.append(chunk)
                room -= chunk.end - chunk.start
        found = self._run(chunks, {each.completion: each for each in drafts}) if chunks else {}
        return [found.get(draft) for draft in drafts]

    def _chunk(self, draft: Draft, room: int) -> Chunk[DraftSequence] | None:
        """What the model has yet to run, up to the draft's end."""
        completion, cache = draft.completion, self._cache
        sequence = cache.sequences.get(completion) or cache.open(completion, draft.start - 1)
        if sequence is None:
            return None
        # The last token always runs, for its logits.
        start, ran = min(sequence.settled, draft.end - 1), sequence.tokens
        wanted = self._known(completion.tokens[start:] + draft.tokens)
        kept = 0
        for old, new in zip(ran[start:], wanted[:-1], strict=False):
            if old != new:
                break
            kept += 1
        del ran[start + kept :]
        if not cache.extend(sequence, wanted[kept : kept + room]):
            return None
        cache.settle(sequence, min(len(ran), draft.start))
        return Chunk(sequence, start + kept, len(ran), len(ran) == draft.end)
