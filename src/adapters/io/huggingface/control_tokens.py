"""`sanitize_control_tokens`: a control token typed into a chat is encoded as plain text.

Such tokens are bracketed with private-use characters before the template runs. The brackets stay
in the prompt's text, so that it gives the same ids wherever it is encoded.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping

import jinja2
from tokenizers import Tokenizer

from ....domain.errors import RequestError
from ....domain.json_fields import Fields
from .tokenizer_file import encode

_OPEN, _CLOSE = "\U000f0000", "\U000f0001"
_NO_BRACKETS = str.maketrans("", "", _OPEN + _CLOSE)
_TEMPLATES_KEPT = 16


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer, config: Fields) -> None:
        self._tokenizer = tokenizer
        self._added = list(tokenizer.get_added_tokens_decoder().values())
        key = "chat_control_tokens"
        self._listed = config.texts(key) if config.has(key) else None
        any_added = _any_of(token.content for token in self._added)
        self._bracketed = re.compile(f"{_OPEN}({any_added}){_CLOSE}|[{_OPEN}{_CLOSE}]")
        self._plain = Tokenizer(tokenizer.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(tokenizer, step) is not None:
                setattr(self._plain, step, getattr(tokenizer, step))
        self._newline = encode(tokenizer, "\n")
        self._pattern = functools.lru_cache(_TEMPLATES_KEPT)(self._find_pattern)

    def bracket(self, values: object, template: str) -> object:
        """A copy of `values`, with the template's control tokens bracketed in every string."""
        pattern = self._pattern(template)
        try:
            return _map_strings(
                values,
                lambda text: pattern.sub(rf"{_OPEN}\g<0>{_CLOSE}", text.translate(_NO_BRACKETS)),
            )
        except RecursionError:
            raise RequestError("The conversation is nested too deeply. Flatten it.") from None

    def encode(self, text: str) -> list[int]:
        # A bracket that the template parted from its fellow still separates the text around it.
        first, *rest = self._bracketed.split(text)
        ids = encode(self._tokenizer, first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            if token:
                spelt = self._continue(self._plain, token)
                if self._tokenizer.token_to_id(token) in spelt:
                    raise RequestError(
                        f"The model sets sanitize_control_tokens, and its tokenizer cannot spell "
                        f"{token!r} as plain text. Take it out of the conversation."
                    )
                ids += spelt
            if following:
                ids += self._continue(self._tokenizer, following)
        return ids

    def _continue(self, tokenizer: Tokenizer, text: str) -> list[int]:
        """Behind a newline, a text does not get the space that SentencePiece gives a first word."""
        ids, skip = encode(tokenizer, f"\n{text}"), len(self._newline)
        return ids[skip:] if ids[:skip] == self._newline else encode(tokenizer, text)

    def _find_pattern(self, template: str) -> re.Pattern[str]:
        """The special tokens, and the added ones that the config lists or the template writes."""
        special = [token.content for token in self._added if token.special]
        others = [token.content for token in self._added if not token.special]
        if self._listed is not None:
            return re.compile(_any_of([*special, *(t for t in others if t in self._listed)]))
        written = _literals(template)
        return re.compile(_any_of([*special, *(t for t in others if t.strip() and t in written)]))


def _any_of(texts: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _literals(template: str) -> str:
    try:
        words = list(jinja2.Environment().lexer.tokenize(template))
    except jinja2.TemplateSyntaxError as error:
        raise RequestError(f"The chat template does not compile: {error}") from None
    return "\0".join(word.value for word in words if word.type in ("data", "string"))


def _map_strings(value: object, change: Callable[[str], str]) -> object:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_strings(item, change) for item in value]
    return value
