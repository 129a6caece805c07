"""Finding that a text is too long without tokenising it whole, which takes 300 bytes a token."""

from ...ports import Tokenizer

_PIECE = 1 << 15
# Cutting text into pieces changes a few tokens at each cut.
_TOKENS_PER_CUT = 32


def count_past(tokenizer: Tokenizer, text: str, limit: int) -> int | None:
    """A count of at least `limit` that the text's tokens exceed. None if they may be fewer."""
    at_least = 0
    for start in range(0, len(text) - _PIECE, _PIECE):
        piece = tokenizer.encode(text[start : start + _PIECE], add_special_tokens=False)
        at_least += len(piece) - _TOKENS_PER_CUT
        if at_least >= limit:
            return at_least
    return None
