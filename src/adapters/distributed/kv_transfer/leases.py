"""The prompts that a prefill server holds, each until it is claimed or its lease ends."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ....ports.connector import TransferName


class Held(NamedTuple):
    digest: str
    tokens: int
    blocks: Sequence[int]
    release: Callable[[], None]


class Leases:
    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.expired = 0
        self._seconds, self._clock = seconds, clock
        self._lock = threading.Lock()
        self._held: dict[TransferName, tuple[float, Held]] = {}
        self._unwanted: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._held)

    def add(self, name: TransferName, held: Held) -> None:
        with self._lock:
            if name.transfer_id in self._unwanted or name in self._held:
                held.release()
            else:
                self._held[name] = (self._clock() + self._seconds, held)

    def claim(self, name: TransferName) -> Held | None:
        """The caller must release it. Its lease no longer runs."""
        with self._lock:
            return self._held.pop(name, (0, None))[1]

    def release(self, name: TransferName) -> None:
        with self._lock:
            names = [name]
            if name.prompt is None:
                # An abort can overtake the step that is computing the prompt.
                self._unwanted.setdefault(name.transfer_id, self._clock() + self._seconds)
                names = [each for each in self._held if each.transfer_id == name.transfer_id]
            for each in self._held.keys() & names:
                self._held.pop(each)[1].release()

    def expire(self) -> None:
        with self._lock:
            now = self._clock()
            for name in [name for name, (end, _) in self._held.items() if end <= now]:
                self._held.pop(name)[1].release()
                self.expired += 1
            while self._unwanted and next(iter(self._unwanted.values())) <= now:
                self._unwanted.popitem(last=False)
