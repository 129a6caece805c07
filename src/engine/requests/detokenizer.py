"""Text from tokens as they come, never splitting a character."""

import codecs
from collections.abc import Callable, Collection, Sequence

from ...ports import OpenTokenizer, Tokenizer
from ...ports.files import BytewiseTokenizer

REPLACEMENT = "\ufffd"
_CONTEXT = 6
_LONGEST_WINDOW = 16
_LONGEST_CHARACTER = 4


class Detokenizer:
    """Decodes a short window of tokens, because a token's text depends on the one before it.

    U+FFFD may be a character, or stand for the start of one. A token's bytes tell which. Where the
    tokenizer does not show them, it is held back until later tokens do.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, hidden: Collection[int] = ()
    ) -> None:
        self._tokenizer, self._decode = tokenizer, tokenizer.decode
        self._open = tokenizer if isinstance(tokenizer, OpenTokenizer) else None
        self._hidden, self._token_text = hidden, token_text(self._open)
        self._bytes = codecs.getincrementaldecoder("utf-8")("replace")
        self._mid_character = False
        self._window: list[int] = []
        self._settled = self._released = 0
        window = [token for token in prompt[-_CONTEXT:] if token not in hidden]
        self._restart(
            ordinary_context(tokenizer) if REPLACEMENT in self._decode(window) else window
        )

    def push(self, token: int) -> str:
        if token in self._hidden:
            return ""
        if self._token_text and REPLACEMENT not in (text := self._token_text(token)):
            return self._end_character() + text if self._mid_character else text
        self._window.append(token)
        text = self._decode(self._window)
        if self._open is None:
            return self._release(text, len(text.rstrip(REPLACEMENT)))
        if REPLACEMENT in text and (partial := partial_bytes(self._open, token)):
            self._window.pop()
            if not self._window:
                self._restart(ordinary_context(self._tokenizer))
            self._mid_character = True
            return self._bytes.decode(partial)
        return self._end_character() + self._release(text, len(text))

    def flush(self) -> str:
        """What was held back as a character that now will never be completed."""
        return self._end_character() + self._decode(self._window)[self._released :]

    def _end_character(self) -> str:
        held, self._mid_character = self._mid_character, False
        return self._bytes.decode(b"", final=True) if held else ""

    def _release(self, text: str, whole: int) -> str:
        fresh = text[self._released : whole]
        self._released += len(fresh)
        if fresh and whole == len(text):
            self._restart(self._window[self._settled :])
        elif len(self._window) > _LONGEST_WINDOW:
            # Only the last few tokens can be part of an unfinished character.
            rest = text[self._released :]
            self._restart(self._window[-_LONGEST_CHARACTER:])
            held = min(len(rest), self._released, _LONGEST_CHARACTER - 1)
            self._released, self._settled = self._released - held, 0
            fresh += rest[: len(rest) - held]
        return fresh

    def _restart(self, window: list[int]) -> None:
        self._window, self._settled = window, len(window)
        self._released = len(self._decode(window))


def token_text(tokenizer: Tokenizer | None) -> Callable[[int], str] | None:
    """Where a token's text does not depend on the one before it."""
    return tokenizer.token_text if isinstance(tokenizer, BytewiseTokenizer) else None


def ordinary_context(tokenizer: Tokenizer) -> list[int]:
    """Tokens after which any other reads as it does in the middle of a text."""
    return tokenizer.encode("a", add_special_tokens=False)


def partial_bytes(tokenizer: OpenTokenizer, token: int) -> bytes | None:
    """For a token that decodes with U+FFFD: its bytes, unless they are whole characters."""
    fragment = tokenizer.fragment(token)
    return None if fragment.decode(errors="replace").encode() == fragment else fragment
