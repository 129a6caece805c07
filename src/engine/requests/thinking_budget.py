"""Ending a model's reasoning once it has spent its tokens."""

import attrs

from ...domain.chat.formats import ReasoningFormat
from ...ports import Tokenizer


@attrs.define
class ThinkingBudget:
    """It then allows only the tokens of the closing tag, and the model goes on to its answer."""

    _tokenizer: Tokenizer
    _form: ReasoningFormat
    _left: int
    _begun: bool
    _over: bool = False
    _recent: str = ""
    _closing: list[int] = attrs.field()
    _closed: int = 0
    """How many of the closing's tokens the answer ends with."""

    @_closing.default
    def _encode_closing(self) -> list[int]:
        return self._tokenizer.encode(self._form.closing, add_special_tokens=False)

    def copy(self) -> "ThinkingBudget":
        return attrs.evolve(self)

    def advance(self, token: int) -> None:
        if self._over:
            return
        opening, closing = self._form.opening.strip(), self._form.closing
        self._recent += self._tokenizer.decode([token])
        if not self._begun:
            self._recent = self._recent.lstrip()
            self._begun = self._recent.startswith(opening)
            self._over = not (self._begun or opening.startswith(self._recent))
            return
        self._left -= 1
        goes_on = token == self._closing[self._closed]
        self._closed = self._closed + 1 if goes_on else int(token == self._closing[0])
        self._over = closing in self._recent or self._closed == len(self._closing)
        self._recent = self._recent[-len(closing) :]

    def forced(self) -> int:
        """As bits, and 0 if nothing is."""
        spent = self._begun and not self._over and self._left <= 0
        return 1 << self._closing[self._closed] if spent else 0
