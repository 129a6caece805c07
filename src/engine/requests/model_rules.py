"""A model's `GenerationRules`, followed along one answer."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import attrs

from ...domain.requests.generation_config import GenerationRules
from .token_filter import token_bits


class ModelRules:
    """What every answer shares. As in transformers, a run of tokens may begin in the prompt."""

    def __init__(self, rules: GenerationRules, vocab_size: int, end_ids: Collection[int]) -> None:
        self.rules = rules
        singles = [word[0] for word in rules.bad_words_ids if len(word) == 1]
        self.allowed = ((1 << vocab_size) - 1) & ~token_bits([*rules.suppress_tokens, *singles])
        self.first_banned = token_bits(rules.begin_suppress_tokens)
        self.ends = token_bits(end_ids)
        self.words = [word for word in rules.bad_words_ids if len(word) > 1]
        rest = attrs.evolve(rules, suppress_tokens=(), bad_words_ids=tuple(self.words))
        self.follows_tokens = rest != GenerationRules()


class AnswerRules:
    def __init__(
        self, model: ModelRules, start: int, end: int, *, own_minimum: bool, structured: bool
    ) -> None:
        """The answer lies between the positions `start` and `end`."""
        self._model, self._rules = model, model.rules
        self._start, self._end = start, end
        shortest = max(self._rules.min_length, start + self._rules.min_new_tokens)
        self._may_end = 0 if own_minimum else shortest
        # A structure has to repeat itself.
        self._ngram = 0 if structured else self._rules.no_repeat_ngram_size
        self._followers: defaultdict[tuple[int, ...], set[int]] = defaultdict(set)
        self._indexed = self._ngram - 1
        self.follows_tokens = model.follows_tokens

    def forced(self, position: int) -> int | None:
        if position == self._end - 1 and self._rules.forced_eos_token_id is not None:
            return self._rules.forced_eos_token_id
        return self._rules.forced_bos_token_id if position == 1 else None

    def mask(self, tokens: Sequence[int]) -> int:
        model, position = self._model, len(tokens)
        if (forced := self.forced(position)) is not None:
            return 1 << forced
        banned = token_bits([word[-1] for word in model.words if _leads_to(tokens, word)])
        after_bos = self._start == 1 and self._rules.forced_bos_token_id is not None
        if position == self._start + after_bos:
            banned |= model.first_banned
        if position < self._may_end:
            banned |= model.ends
        if self._ngram:
            banned |= token_bits(self._repeats(tokens))
        return model.allowed & ~banned

    def biases(self, tokens: Sequence[int]) -> dict[int, float]:
        """For the next token. It always has the same keys."""
        biases: defaultdict[int, float] = defaultdict(float)
        for run, bias in self._rules.sequence_bias:
            biases[run[-1]] += bias if _leads_to(tokens, run) else 0
        return biases

    def _repeats(self, tokens: Sequence[int]) -> Collection[int]:
        before = self._ngram - 1
        for at in range(self._indexed, len(tokens)):
            self._followers[tuple(tokens[at - before : at])].add(tokens[at])
        self._indexed = max(self._indexed, len(tokens))
        return self._followers.get(tuple(tokens[len(tokens) - before :]), ())


def _leads_to(tokens: Sequence[int], run: tuple[int, ...]) -> bool:
    return len(run) <= len(tokens) and tuple(tokens[len(tokens) - len(run) + 1 :]) == run[:-1]
