"""What the proposers that run a network share: running it, and the record of how it does."""

import math
import time
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from ...domain.planning.decode_speed import decode_bytes
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk
from ...domain.speculation.acceptance import Acceptance
from ...domain.speculation.costs import RunCosts
from ...ports import NO_TOKEN, Program, StepShape
from ..requests.completion import Completion
from ..runner.bound_model import BoundModel
from ..runner.sampler import SampleRow
from .cache import DraftCache, DraftSequence
from .draft import Draft
from .pricing import Pricing
from .proposer import Bid, Proposal

# A network that has stopped paying may spend this share of the time on finding out if it would now.
_PROBING = 0.015
_MOST_SAVED = 50
# What a probe costs a device that must stop running ahead for it.
_WAITING = 0.2
HOPE = 0.9
"""The chance that a probe is tried for."""
_LEAST_BID = 1e-3


class _Guess(NamedTuple):
    draft: Draft
    position: int
    token: int
    confidence: float


class NetworkProposer:
    """It samples as the target will, with the same settings and the same random number.

    So the two agree at any temperature wherever their distributions do.
    """

    def __init__(self, target: Plan, bound: BoundModel, program: Program, plan: Plan) -> None:
        self.plan, self.pricing = plan, Pricing(target)
        self._bound, self._program = bound, program
        self._cache = DraftCache(plan)
        self._vocabulary = min(plan.model.vocab_size, target.model.vocab_size)
        self._narrower = plan.model.vocab_size < target.model.vocab_size
        self._costs = RunCosts(self.pricing.free_rows, decode_bytes(plan) / decode_bytes(target))
        self._waiting = _WAITING if bound.device.asynchronous else 0
        self._greedy, self._sampled = Acceptance(), Acceptance()
        self._guesses: list[_Guess] = []
        self._batch = 1
        self._saved = 0.0

    def bid(self, draft: Draft) -> Bid:
        raise NotImplementedError

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Proposal | None]:
        raise NotImplementedError

    def overhead(self, drafts: Sequence[Draft]) -> float:
        return self._costs[self._batch].plain

    def begin_step(
        self, running: Container[Completion], drafts: Sequence[Draft], batch: int
    ) -> None:
        """`drafts` are still empty, and `batch` counts the step's rows without them."""
        self._batch, self._saved = batch, min(self._saved + _PROBING, _MOST_SAVED)
        self._cache.keep_only(running)
        # A guess shows how good the network is whether or not it got a row of the step.
        for draft, position, token, confidence in self._guesses:
            *before, chosen = draft.completion.tokens[draft.start : position + 1] or [NO_TOKEN]
            known = len(draft.completion.tokens) > position
            if known and before == draft.tokens[: position - draft.start]:
                self._acceptance(draft.completion).note(confidence, token == chosen)
        self._guesses.clear()

    def will_follow(self, chunks: Sequence[Chunk[Completion]], running: int) -> bool:
        """Whether it needs the hidden states and the tokens of the step that is to be launched."""
        return False

    def reset(self) -> None:
        self._cache.reset()
        self._guesses.clear()

    def _acceptance(self, completion: Completion) -> Acceptance:
        return self._sampled if completion.params.temperature else self._greedy

    def _chance(self, completion: Completion) -> float:
        return max(self._acceptance(completion).mean, _LEAST_BID)

    def _can_probe(self, time: float) -> bool:
        return self._saved >= time + self._waiting

    def _can_sample(self, draft: Draft) -> bool:
        edited = draft.constraints.edits.tokens
        return not (self._narrower and edited and max(edited) >= self._vocabulary)

    def _run(
        self, chunks: Sequence[Chunk[DraftSequence]], drafts: Mapping[Completion, Draft]
    ) -> dict[Draft, Proposal]:
        """Each chunk that `samples` gives the next token of its draft."""
        began, sampler = time.perf_counter(), self._bound.sampler
        rows, owners, end = [], [], 0
        for chunk in chunks:
            end += chunk.end - chunk.start
            if chunk.samples:
                owners.append(draft := drafts[chunk.sequence.completion])
                last = draft.tokens[-1] if draft.tokens else NO_TOKEN
                rows.append(SampleRow(draft.completion, end - 1, draft.end, 0, draft_token=last))
        rows = next(sampler.slices(rows))
        self._bound.inputs.write(chunks, {}, sampler.results.tokens)
        sampler.select(rows)
        self._program.run(StepShape(end, len(chunks), len(rows)))
        if not rows:
            return {}
        proposals = {}
        for draft, (_, token, scores) in zip(owners, sampler.sample(rows)(), strict=False):
            if scores and token < self._vocabulary:
                confidence = math.exp(scores[token].logprob)
                self._guesses.append(_Guess(draft, draft.end, token, confidence))
                chance = self._acceptance(draft.completion).chance(confidence)
                proposals[draft] = Proposal(token, max(chance, _LEAST_BID))
        cost, extra = self._costs[self._batch], end - len(chunks)
        if step := self.pricing.steps[self._batch].plain:
            cost.note(len(chunks), extra, (time.perf_counter() - began) / step)
        self._saved = max(0, self._saved - cost.plain * (1 + cost.row * extra) - self._waiting)
        return proposals

    def _known(self, tokens: list[int]) -> list[int]:
        """Its table may lack padding, and tokens that no text has, such as an image's."""
        return [min(token, self._vocabulary - 1) for token in tokens]
