"""`text_offset`: where each token begins in a completion's text. A hidden token has no width."""

from collections.abc import Sequence

from ...engine.requests.detokenizer import Detokenizer
from ...ports import Tokenizer

_LONGEST_SILENCE = 16


class TextOffsets:
    """One for each choice, because the offsets run on from chunk to chunk."""

    def __init__(
        self, tokenizer: Tokenizer | None, before: Sequence[int], start: int, *, skip_special: bool
    ) -> None:
        self.position = start
        self._tokenizer, self._skip_special = tokenizer, skip_special
        self._detokenizer = self._after(before)
        self._silent = 0

    def place(self, token: int) -> int:
        offset = self.position
        if self._detokenizer:
            text = self._detokenizer.push(token)
            self._silent = 0 if text else self._silent + 1
            # Bytes that never make a character would be decoded again with every token.
            if self._silent == _LONGEST_SILENCE and (text := self._detokenizer.flush()):
                self._detokenizer = self._after(())
            self._silent %= _LONGEST_SILENCE
            self.position += len(text)
        return offset

    def _after(self, tokens: Sequence[int]) -> Detokenizer | None:
        if self._tokenizer is None:
            return None
        return Detokenizer(self._tokenizer, tokens, skip_special=self._skip_special)


def echo_offsets(tokenizer: Tokenizer | None, tokens: Sequence[int], echo: str) -> list[int]:
    """A special token shows only if the prompt spells it, and not if the tokenizer added it."""
    offsets, found = TextOffsets(tokenizer, (), 0, skip_special=False), []
    for token in tokens:
        hidden = (
            tokenizer is not None
            and token in tokenizer.special_ids
            and not echo.startswith(tokenizer.decode([token]), offsets.position)
        )
        found.append(min(offsets.position if hidden else offsets.place(token), len(echo)))
    return found
