"""The proposers that run no model."""

from collections.abc import Sequence

from ...domain.speculation.config import SpeculativeConfig
from ...domain.speculation.lookup import PromptLookup
from ...ports import Tokenizer
from .draft import Draft
from .proposer import Bid, Proposal

# Once a step has indexed this many tokens, other sequences wait for their first lookup.
_INDEXED_PER_STEP = 1 << 15
_MOST_PREFIXES = 16
_LONGEST = 0.85


class _Free:
    def guess(self, draft: Draft) -> Proposal | None:
        raise NotImplementedError

    def bid(self, draft: Draft) -> Bid:
        guess = self.guess(draft)
        return Bid(guess.chance) if guess else Bid()

    def overhead(self, drafts: Sequence[Draft]) -> float:
        return 0

    def propose(self, drafts: Sequence[Draft]) -> Sequence[Proposal | None]:
        return [self.guess(draft) for draft in drafts]


class ForcedProposer(_Free):
    """The text that a grammar, or a spent thinking budget, leaves no choice about."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer

    def guess(self, draft: Draft) -> Proposal | None:
        mask, tokens = draft.mask, []
        if not mask or mask.bit_count() > _MOST_PREFIXES:
            return None
        while mask:
            tokens.append(mask.bit_length() - 1)
            mask ^= 1 << tokens[-1]
        if len(tokens) == 1:
            return Proposal(tokens[0], 1)
        if self._tokenizer is None or draft.completion.matcher is None:
            return None
        # A grammar allows every token that starts its text, and models mostly take the longest.
        texts = {self._tokenizer.decode([token]): token for token in tokens}
        longest = max(texts, key=len)
        return Proposal(texts[longest], _LONGEST) if all(map(longest.startswith, texts)) else None


class LookupProposer(_Free):
    def __init__(self, config: SpeculativeConfig) -> None:
        self._config = config
        self._indexed = 0

    def begin_step(self) -> None:
        self._indexed = 0

    def guess(self, draft: Draft) -> Proposal | None:
        completion = draft.completion
        if completion.lookup is None:
            if self._indexed >= _INDEXED_PER_STEP:
                return None
            completion.lookup = PromptLookup(completion.tokens, self._config)
            self._indexed += len(completion.tokens)
        guess = completion.lookup.guess(draft.tokens)
        return Proposal(*guess) if guess else None
