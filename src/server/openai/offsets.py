"""`text_offset`: where each token begins in a completion's text. A hidden token has no width."""

from collections.abc import Collection, Sequence

from ...engine.requests.detokenizer import Detokenizer
from ...ports import Tokenizer


class TextOffsets:
    """One for each choice, because the offsets run on from chunk to chunk."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        before: Sequence[int],
        start: int,
        hidden: Collection[int] = (),
    ) -> None:
        self.position = start
        self._detokenizer = Detokenizer(tokenizer, before, hidden=hidden) if tokenizer else None

    def place(self, token: int) -> int:
        offset = self.position
        if self._detokenizer:
            self.position += len(self._detokenizer.push(token))
        return offset


def echo_offsets(tokenizer: Tokenizer | None, tokens: Sequence[int], echo: str) -> list[int]:
    """A special token shows only if the prompt spells it, and not if the tokenizer added it."""
    offsets, found = TextOffsets(tokenizer, (), 0), []
    for token in tokens:
        hidden = (
            tokenizer is not None
            and token in tokenizer.special_ids
            and not echo.startswith(tokenizer.decode([token]), offsets.position)
        )
        found.append(min(offsets.position if hidden else offsets.place(token), len(echo)))
    return found
