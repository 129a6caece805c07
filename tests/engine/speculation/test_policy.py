"""How many tokens are drafted, and by whom, on a clock that is made up."""

import random
from types import SimpleNamespace

import pytest

from hexinfer.domain.planning.footprint import StepLimits
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence
from hexinfer.domain.speculation.acceptance import Acceptance
from hexinfer.domain.speculation.config import SpeculativeConfig
from hexinfer.domain.speculation.costs import RunCost
from hexinfer.engine.speculation.draft import Draft
from hexinfer.engine.speculation.pricing import Pricing
from hexinfer.engine.speculation.proposer import Bid, Proposal, lengthen

PLAN = SimpleNamespace(
    options=SimpleNamespace(speculative_config=SpeculativeConfig()),
    platform=SimpleNamespace(host_memory=True),
)


class Steady:
    def __init__(self, token, chance, time=0):
        self.token, self.chance, self.time = token, chance, time

    def bid(self, draft):
        return Bid(self.chance)

    def overhead(self, drafts):
        return self.time

    def propose(self, drafts):
        return [Proposal(self.token, self.chance)] * len(drafts)


def drafted(*proposers, batch=1, row=None, rows=256):
    pricing = Pricing(PLAN)
    for step in range(40 if row else 0):
        pricing.steps[batch].note(batch, step % 4, 1 + row * (step % 4))
    answer = SimpleNamespace(
        tokens=[1], mask=lambda: None, ends_on=lambda _: False, follows_tokens=False
    )
    drafts = [Draft(answer, 8, None) for _ in range(batch)]
    lengthen(drafts, proposers, pricing.prices(batch), rows)
    return [token for draft in drafts for token in draft.tokens]


def test_a_draft_is_longer_the_surer_its_model_and_the_cheaper_a_row():
    by_chance = [len(drafted(Steady(1, chance, 0.1))) for chance in (0.15, 0.5, 0.7, 0.95)]
    by_row = [len(drafted(Steady(1, 0.7, 0.1), row=row)) for row in (0.9, 0.3, 0.05)]
    assert (by_chance, by_row) == ([0, 2, 4, 8], [0, 2, 4])


def test_nothing_is_drafted_under_load_but_what_is_sure():
    assert not drafted(Steady(1, 0.85, 0.1), batch=32)
    assert len(drafted(Steady(1, 1), batch=32, rows=40)) == 40


def test_a_free_guess_is_taken_unless_the_model_is_better_by_its_cost():
    model = Steady(2, 0.8, 0.1)
    assert [drafted(Steady(1, chance), model)[0] for chance in (0.5, 0.75)] == [2, 1]


def test_a_rows_cost_is_found_through_noise_drift_and_stalls():
    cost, noise = RunCost(row=0.5), random.Random(0)
    for step in range(300):
        extra, stall = noise.randrange(7), 50 * (step % 20 == 0)
        cost.note(1, extra, (1 + step / 300) * (1 + 0.04 * extra) * noise.gauss(1, 0.02) + stall)
    assert (cost.plain, cost.row) == pytest.approx((2, 0.04), rel=0.15)


def test_a_row_that_seemed_dear_is_tried_again():
    cost = RunCost(row=0.1)
    for step in range(50):
        cost.note(1, step % 2, 1 + 5 * (step % 2))
    assert cost.row > 1
    for _ in range(600):
        cost.note(1, 0, 1)
    assert cost.row == 0.1


def test_confidence_is_believed_only_as_far_as_it_proves_right():
    acceptance = Acceptance()
    for _ in range(30):
        acceptance.note(0.95, right=False)
        acceptance.note(0.05, right=True)
    assert acceptance.chance(1.0) < 0.15 and acceptance.chance(0.0) > 0.85
    assert acceptance.mean == pytest.approx(0.5, abs=0.02)


def test_a_draft_that_keeps_failing_is_doubted_however_sure_it_is():
    acceptance = Acceptance()
    for _ in range(8):
        acceptance.note(0.5, right=False)
    assert acceptance.chance(1.0) < 0.11


def test_rejected_tokens_give_their_blocks_back():
    scheduler = Scheduler(10, 2, StepLimits(tokens=16, sequences=1))
    scheduler.add(sequence := TokenSequence([1, 2], 20))
    [chunk] = scheduler.schedule()
    assert len(scheduler.with_draft(chunk, [7] * 8).draft) == 8 and scheduler.pool.free == 5
    sequence.tokens.append(3)
    sequence.in_flight = 0
    scheduler.schedule()
    assert scheduler.pool.free == 8
