"""Stop strings over streamed text: nothing is released that may turn out to be part of one."""

from collections.abc import Sequence


class StopScanner:
    def __init__(self, stops: Sequence[str], *, include_stop: bool = False) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.matched: str | None = None

    def feed(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now safe to release, and sets `matched` at a stop string."""
        if not self._stops:
            return text
        seen, text = len(self._held), self._held + text
        if may_stop and (found := self._first_match(text, seen)):
            end, start, self.matched = found
            self._held = ""
            return text[: end if self._include_stop else start]
        safe = min(_open_prefix_start(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _first_match(self, text: str, seen: int) -> tuple[int, int, str] | None:
        """The match that ends first, so that the result does not depend on how text is split."""
        starts = ((text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops)
        return min(
            ((start + len(stop), start, stop) for start, stop in starts if start >= 0), default=None
        )


def _open_prefix_start(text: str, stop: str) -> int:
    """Where the longest tail of `text` that `stop` could complete begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
