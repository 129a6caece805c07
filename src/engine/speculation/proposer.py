"""The one interface of all ways to guess a token, and the choice among them.

Time is counted in plain steps of the present batch. A token is drafted if its chance of being kept
is worth more than the tokens that the engine would otherwise make in the time that it costs.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from .draft import Draft


class Proposal(NamedTuple):
    token: int
    chance: float
    """Of being right, if the draft is so far."""


class Bid(NamedTuple):
    """What a proposer expects of a draft's next token, before it does any work."""

    chance: float = 0
    time: float = 0


class Proposer(Protocol):
    def bid(self, draft: Draft) -> Bid: ...

    def overhead(self, drafts: Sequence[Draft]) -> float:
        """The time that `propose` takes, besides that of each bid."""

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Proposal | None]:
        """One more token for each."""


class Prices(NamedTuple):
    """In tokens."""

    step: float = 0
    row: float = 0
    first_row: float = 0
    """Of a sequence's first draft token."""

    def of_next(self, draft: Draft) -> float:
        return self.row if draft.tokens else self.first_row


def lengthen(
    drafts: Sequence[Draft], proposers: Sequence[Proposer], prices: Prices, rows: int
) -> float:
    """Adds tokens for as long as that pays, up to `rows` in all. Returns the time spent."""
    spent = 0.0
    while drafts := [each for each in drafts if len(each.tokens) < each.most][:rows]:
        grown = []
        for proposer, takers in award(drafts, proposers, prices):
            spent += proposer.overhead(takers)
            for draft, proposal in zip(takers, proposer.propose(takers), strict=True):
                pays = proposal and draft.chance * proposal.chance >= prices.of_next(draft)
                if proposal and pays and draft.append(*proposal):
                    grown.append(draft)
        drafts, rows = grown, rows - len(grown)
    return spent


def award(
    drafts: Sequence[Draft], proposers: Sequence[Proposer], prices: Prices
) -> Iterator[tuple[Proposer, list[Draft]]]:
    """`proposers` go from the cheapest up. Each must beat those before it by its own overhead."""
    worth = {
        draft: [
            draft.chance * chance - prices.step * time
            for chance, time in (proposer.bid(draft) for proposer in proposers)
        ]
        for draft in drafts
    }
    for index, proposer in reversed(list(enumerate(proposers))):
        gains = {
            draft: gain
            for draft, bids in worth.items()
            if (gain := bids[index] - max([prices.of_next(draft), *bids[:index]])) > 0
        }
        takers = list(gains)
        if takers and sum(gains.values()) > prices.step * proposer.overhead(takers):
            worth = {draft: bids for draft, bids in worth.items() if draft not in gains}
            yield proposer, takers
