"""Text from tokens as they come, never splitting a character."""

from collections.abc import Sequence

from ...ports import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT = 6


class Detokenizer:
    """Decodes a short window of tokens, because a token's text depends on the one before it."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], *, skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special else ()
        self._window = [token for token in prompt[-_CONTEXT:] if token not in self._skipped]
        while _INCOMPLETE in self._decode(self._window):
            del self._window[0]
        self._settled = len(self._window)
        self._released = len(self._decode(self._window))

    def push(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        fresh = whole[self._released :]
        self._released += len(fresh)
        if fresh and len(whole) == len(text):
            del self._window[: self._settled]
            self._settled = len(self._window)
            self._released = len(self._decode(self._window))
        return fresh

    def flush(self) -> str:
        """What was held back as a character that now will never be completed."""
        return self._decode(self._window)[self._released :]
