"""From texts to the token ids of one sequence, which fit the context or are refused."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...domain.checks import unicode_text
from ...domain.errors import RequestError
from ...domain.requests.context import ContextLengthError
from ...ports import PairTokenizer

_TEXTS_AT_ONCE = 256
_CHARACTERS_AT_ONCE = 1 << 18
# A long text is tokenised only as far as is needed. The cut changes the last few tokens.
_CHARACTERS_A_TOKEN, _MOST_CHARACTERS_A_TOKEN, _MARGIN = 8, 64, 32


class Room(NamedTuple):
    """The tokens that a sequence may have, and whether more are cut off or refused."""

    tokens: int
    truncates: bool

    def beside(self, specials: int, length: int) -> int:
        """How many of a text's `length` tokens stay."""
        total = specials + length
        if total > self.tokens and not self.truncates:
            count = f"{'at least ' * (length >= self.tokens + _MARGIN)}{total}"
            raise ContextLengthError(
                self.tokens,
                total,
                f"The input has {count} tokens. Split it, or set truncate_prompt_tokens to -1 to "
                "cut its end off.",
            )
        if total > self.tokens <= specials:
            raise RequestError(
                f"{self.tokens} tokens leave no room beside the model's own {specials}. "
                "Raise truncate_prompt_tokens or --max-model-len."
            )
        return min(length, self.tokens - specials)


def leading_tokens(
    tokenizer: PairTokenizer, texts: Sequence[str], room: Room
) -> Iterator[list[int]]:
    """Of each text all its tokens, or else more than there is room for."""
    enough = room.tokens + _MARGIN
    size = enough * _CHARACTERS_A_TOKEN
    most = max(enough * _MOST_CHARACTERS_A_TOKEN, _CHARACTERS_AT_ONCE)
    for group in _groups(texts, size):
        # A text with a lone surrogate is refused in its turn, below.
        heads = [text[:size].encode(errors="ignore").decode() for text in group]
        for text, ids in zip(group, tokenizer.encode_batch(heads), strict=True):
            read = len(unicode_text("A text", text[:size]))
            while len(ids) < enough and read < len(text):
                if read >= most:
                    raise RequestError(f"The input has over {most} characters. Split it.")
                read = min(most, 4 * read)
                (ids,) = tokenizer.encode_batch([unicode_text("A text", text[:read])])
            yield ids


def longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """What stays of a pair's lengths, by the rule of transformers' tokenizers."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _groups(texts: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    start = 0
    while start < len(texts):
        lengths = (min(len(text), size) for text in texts[start : start + _TEXTS_AT_ONCE])
        count = sum(total <= _CHARACTERS_AT_ONCE for total in itertools.accumulate(lengths)) or 1
        yield texts[start : start + count]
        start += count
