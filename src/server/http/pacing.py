"""When streams write. A write costs more than the rest of a token's path, so busy ones share it."""

import asyncio

_WRITES_A_SECOND = 400


class Pacer:
    """Wakes all the streams that have news at once, and then lets them gather more for a while."""

    def __init__(self, longest_delay: float) -> None:
        self._longest_delay = longest_delay
        self._waiting: set[asyncio.Event] = set()
        self._next = 0.0

    def wake(self, stream: asyncio.Event) -> None:
        if not self._waiting:
            asyncio.get_running_loop().call_at(self._next, self._wake_all)
        self._waiting.add(stream)

    def _wake_all(self) -> None:
        pause = min(self._longest_delay, len(self._waiting) / _WRITES_A_SECOND)
        self._next = asyncio.get_running_loop().time() + pause
        for stream in self._waiting:
            stream.set()
        self._waiting.clear()
