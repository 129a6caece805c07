"""The bytes that each token adds to a text, and the tokens that hold given bytes."""

import bisect
import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from ...ports import OpenTokenizer, Tokenizer
from .detokenizer import REPLACEMENT, ordinary_context, partial_bytes

# No UTF-8 text has this byte, so no match spans two tokens.
_SEPARATOR = b"\xff"


class Vocabulary:
    """Building one decodes every token, so it is built on first use and kept."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.tokenizer = tokenizer
        self.spellings: list[bytes] = []
        self.opaque: list[int] = []
        """Tokens that hold part of a character, where the tokenizer does not say which part."""
        context = ordinary_context(tokenizer)
        skip = len(tokenizer.decode(context))
        shows_bytes = tokenizer if isinstance(tokenizer, OpenTokenizer) else None
        for token in range(min(size, tokenizer.vocabulary)):
            text, partial = tokenizer.decode([*context, token])[skip:], None
            if REPLACEMENT in text and shows_bytes:
                partial = partial_bytes(shows_bytes, token)
            elif REPLACEMENT in text:
                self.opaque.append(token)
            self.spellings.append(partial or text.encode())
        self.longest = max(map(len, self.spellings))
        order = sorted(range(len(self.spellings)), key=self.spellings.__getitem__)
        self._order = np.array(order)
        self._sorted = [self.spellings[token] for token in order]
        self._joined = _SEPARATOR.join(self.spellings)
        self._ends = list(itertools.accumulate(len(each) + 1 for each in self.spellings))

    def containing(self, texts: Iterable[bytes]) -> int:
        """As bits."""
        flags = self._flags()
        for text in texts:
            at = self._joined.find(text)
            while at >= 0:
                token = bisect.bisect(self._ends, at)
                flags[token] = True
                at = self._joined.find(text, self._ends[token])
        return _bits(flags)

    def begins_a_token(self, text: bytes) -> bool:
        first = bisect.bisect_left(self._sorted, text)
        return first < len(self._sorted) and self._sorted[first].startswith(text)

    def starting_with(self, texts: Iterable[bytes]) -> int:
        """As bits."""
        flags = self._flags()
        for text in texts:
            after = text[:-1] + bytes([text[-1] + 1])
            first, end = (bisect.bisect_left(self._sorted, each) for each in (text, after))
            flags[self._order[first:end]] = True
        return _bits(flags)

    def _flags(self) -> NDArray[np.bool_]:
        return np.zeros(len(self.spellings), bool)


def _bits(flags: NDArray[np.bool_]) -> int:
    return int.from_bytes(np.packbits(flags, bitorder="little").tobytes(), "little")
