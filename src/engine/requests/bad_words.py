"""Keeping strings out of an answer, however its tokens would spell them."""

import copy
import functools
from collections.abc import Collection, Iterator

from .vocabulary import Vocabulary

_MASKS_KEPT = 32


class BadWords:
    """Bans each token that would complete a word.

    A `hidden` token adds no text, so a word runs across it. It counts only in a word that has its
    whole spelling.
    """

    def __init__(
        self, words: Collection[str], vocabulary: Vocabulary, hidden: Collection[int]
    ) -> None:
        self._vocabulary, self._hidden = vocabulary, hidden
        self._words = {word.encode(errors="surrogatepass") for word in words}
        self._longest = max(map(len, self._words))
        spellings = vocabulary.spellings
        unseen = [token for token in hidden if token < len(spellings)]
        self._visible = ~sum(1 << token for token in unseen)
        self._named = {t for t in unseen if any(spellings[t] in word for word in self._words)}
        self.always = vocabulary.containing(self._words) & self._visible
        """The tokens that hold a whole word, as bits."""
        # For each beginning of a word, the rests that one token could supply.
        self._endings: dict[bytes, list[bytes]] = {}
        for word in self._words:
            for cut in range(max(1, len(word) - vocabulary.longest), len(word)):
                if vocabulary.begins_a_token(word[cut:]):
                    self._endings.setdefault(word[:cut], []).append(word[cut:])
        self._cuts = sorted({len(beginning) for beginning in self._endings})
        visible = self._visible
        self._starting_with = functools.lru_cache(_MASKS_KEPT)(
            lambda rests: vocabulary.starting_with(rests) & visible
        )
        self._opaque = () if all(map(str.isascii, words)) else vocabulary.opaque
        # The end of the answer: as it is shown, with the named tokens too, and as tokens.
        self._shown = self._spelled = b""
        self._recent: tuple[int, ...] = ()

    def copy(self) -> "BadWords":
        return copy.copy(self)

    def advance(self, token: int) -> None:
        spelling, keep = self._vocabulary.spellings[token], -self._longest
        if token not in self._hidden or token in self._named:
            self._spelled = (self._spelled + spelling)[keep:]
        if token not in self._hidden:
            self._shown = (self._shown + spelling)[keep:]
            if self._opaque:
                self._recent = (*self._recent, token)[keep:]
                self._shown = self._decode(self._recent)[keep:]

    def completing(self) -> int:
        """As bits, the tokens that would complete a word here, beside those of `always`."""
        rests = {rest for tail in {self._shown, self._spelled} for rest in self._rests(tail)}
        banned = self._starting_with(frozenset(rests)) if rests else 0
        for token in self._opaque:
            text = self._decode((*self._recent, token))
            banned |= (any(word in text for word in self._words) << token) & self._visible
        for token in self._named:
            text = self._spelled + self._vocabulary.spellings[token]
            spelling = self._vocabulary.spellings[token]
            banned |= any(spelling in word and text.endswith(word) for word in self._words) << token
        return banned

    def _rests(self, tail: bytes) -> Iterator[bytes]:
        """What is missing of each word that `tail` has begun."""
        for cut in self._cuts:
            if cut > len(tail):
                return
            yield from self._endings.get(tail[-cut:], ())

    def _decode(self, tokens: tuple[int, ...]) -> bytes:
        return self._vocabulary.tokenizer.decode(tokens).encode()
