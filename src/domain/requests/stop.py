"""Stop strings over streamed text: nothing is released that may turn out to be part of one."""

import bisect
from collections.abc import Callable, Iterator, Sequence

_Match = tuple[int, int, str]
"""End, start and stop string. The first to end wins, however the text is split."""


class StopScanner:
    """A stop string matches the text as it is shown, or with its hidden tokens spelled out.

    `may_drop` is asked whether the answer may end without the text that a match would cut off.
    """

    def __init__(
        self,
        stops: Sequence[str],
        *,
        include_stop: bool = False,
        may_drop: Callable[[str], bool] = lambda tail: True,
    ) -> None:
        self._stops = sorted(stops)
        self._longest = max(map(len, stops), default=0)
        self._include_stop = include_stop
        self._may_drop = may_drop
        self._held = ""
        self._spelled = ""  # the end of the text with hidden tokens, while a match may begin in it
        self._shown: list[bool] = []  # for each letter of that
        self.matched: str | None = None

    def feed(self, text: str, *, may_stop: bool = True, hidden: bool = False) -> str:
        """Returns the text that is now safe to release, and sets `matched` at a stop string.

        With `hidden`, the text is the spelling of one token that the answer does not show.
        """
        if hidden and not any(text in stop for stop in self._stops):
            return ""
        if not self._stops:
            return text
        seen, spelled_seen = len(self._held), len(self._spelled)
        self._held += "" if hidden else text
        self._spelled += text
        self._shown += [not hidden] * len(text)
        held = self._held
        if may_stop:
            matches = {*self._matches(held, seen), *self._hidden_matches(spelled_seen)}
            for end, start, stop in sorted(matches):
                cut = end if self._include_stop else start
                if self._may_drop(held[cut:]):
                    self.matched, self._held = stop, ""
                    return held[:cut]
        start = self._open_start(self._spelled)
        safe = min(self._open_start(held), self._place(start))
        self._held = held[safe:]
        self._spelled, self._shown = self._spelled[start:], self._shown[start:]
        return held[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _matches(self, text: str, seen: int) -> Iterator[_Match]:
        for stop in self._stops:
            start = text.find(stop, max(0, seen - len(stop) + 1))
            while start >= 0:
                yield start + len(stop), start, stop
                start = text.find(stop, start + 1)

    def _hidden_matches(self, seen: int) -> Iterator[_Match]:
        if not all(self._shown):
            for end, start, stop in self._matches(self._spelled, seen):
                # Letters inside a hidden token's spelling are no text of their own.
                if len(stop) >= len(self._spelled) - seen or self._shown[-1]:
                    yield self._place(end), self._place(start), stop

    def _place(self, spelled_place: int) -> int:
        """The same place in the held text."""
        return len(self._held) - sum(self._shown[spelled_place:])

    def _open_start(self, text: str) -> int:
        """Where the longest tail of `text` that a stop string could complete begins."""
        for start in range(max(0, len(text) - self._longest + 1), len(text)):
            # In sorted order, the strings that go on from a tail come right after it.
            after = bisect.bisect(self._stops, tail := text[start:])
            if after < len(self._stops) and self._stops[after].startswith(tail):
                return start
        return len(text)
