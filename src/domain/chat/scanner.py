"""Reading text that is still arriving. Each method is a generator that yields to wait for more."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple, TypeVar

from .markers import NAME, any_of, patterns

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]
_SPACE = re.compile(r"\s*")


class Found(NamedTuple):
    marker: str
    name: str
    length: int


class Scanner:
    """It decides only what no later text can change, so the cuts between pieces never matter."""

    def __init__(self) -> None:
        self._text, self._at = "", 0
        self.ended = False

    def feed(self, text: str, *, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def unread(self, text: str) -> None:
        self._text, self._at = text + self._text[self._at :], 0

    def advance(self, length: int) -> str:
        self._at += length
        return self._text[self._at - length : self._at]

    def peek(self, markers: Sequence[str]) -> Reading[Found | None]:
        """The first of them that stands here."""
        for marker in markers:
            whole, begun = patterns(marker)
            while True:
                match = whole.match(self._text, self._at)
                settled = self.ended or not begun.match(self._text, self._at)
                if match and (settled or not marker.endswith(NAME)):
                    name = match[1].strip() if whole.groups else ""
                    return Found(marker, name, match.end() - self._at)
                if settled:
                    break
                yield
        return None

    def take(self, markers: Sequence[str]) -> Reading[Found | None]:
        if found := (yield from self.peek(markers)):
            self._at += found.length
        return found

    def drop_cut(self, markers: Sequence[str]) -> None:
        """Drops the rest of a text that has ended within one of them."""
        if self.ended and any(patterns(m).begun.match(self._text, self._at) for m in markers):
            self._at = len(self._text)

    def until(self, markers: Sequence[str], sink: Sink) -> Reading[Found | None]:
        """Passes on the text before the first marker, which stays unread. None is the end."""
        search = any_of(tuple(markers)).search
        while True:
            next_place = search(self._text, self._at)
            assert next_place
            sink(self.advance(next_place.start() - self._at))
            if self._at < len(self._text):
                if found := (yield from self.peek(markers)):
                    return found
                sink(self.advance(1))
            elif self.ended:
                return None
            else:
                yield

    def run(self, pattern: re.Pattern[str], sink: Sink) -> Reading[str]:
        """Passes on a run of the pattern's letters. Returns the next letter, or "" at the end."""
        while True:
            match = pattern.match(self._text, self._at)
            assert match
            sink(self.advance(match.end() - self._at))
            if self._at < len(self._text) or self.ended:
                return self._text[self._at : self._at + 1]
            yield

    def skip(self, pattern: re.Pattern[str] = _SPACE) -> Reading[str]:
        return (yield from self.run(pattern, len))

    def letter(self) -> Reading[str]:
        while self._at == len(self._text) and not self.ended:
            yield
        return self.advance(min(1, len(self._text) - self._at))
