"""One sequence's draft tokens for one step, as they are chosen."""

import functools

from ..requests.completion import Completion
from ..requests.grammar_workers import GrammarWorkers
from ..requests.lookahead import Constraints, Lookahead

# After its grammar was too slow to follow ahead, an answer goes so many tokens with no draft.
_REST = 32


class Draft:
    def __init__(self, completion: Completion, most: int, workers: GrammarWorkers) -> None:
        self.completion = completion
        self.start = len(completion.tokens)
        self.most = most
        self.tokens: list[int] = []
        self.chance = 1.0
        """That all of its tokens are right."""
        self.expected = 0.0
        """How many of them will be."""
        self.constraints: Constraints = completion
        """On its next token."""
        self.mask = completion.mask()
        self._workers = workers
        completion.ahead = []

    @property
    def end(self) -> int:
        """The position of its next token."""
        return self.start + len(self.tokens)

    def append(self, token: int, chance: float) -> bool:
        """Refuses a token that cannot come next, or that nothing could follow."""
        ruled_out = self.mask is not None and not self.mask >> token & 1
        if ruled_out or self.completion.ends_on(token):
            return False
        if self.completion.follows_tokens and not self._look_past(token):
            return False
        self.tokens.append(token)
        self.chance *= chance
        self.expected += self.chance
        return True

    def _look_past(self, token: int) -> bool:
        completion = self.completion
        edits, allowed = self.constraints.edits, self.constraints.filter
        if allowed and allowed.follows_tokens:
            allowed = allowed.copy()
            advance = functools.partial(allowed.advance, token)
            if allowed.matcher is None:
                advance()
            elif not self._workers.attempt(advance):
                completion.drafts_from = self.start + _REST
                return False
            elif allowed.matcher.complete:
                return False
        if completion.params.has_penalties:
            edits = edits.copy()
            edits.count(token)
        self.constraints = Lookahead(token, edits, allowed, completion.mask_of)
        self.mask = self.constraints.mask()
        completion.ahead.append(self.constraints)
        return True
