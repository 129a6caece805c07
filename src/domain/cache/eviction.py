"""Which cached thing gives up its blocks next."""

import heapq
import itertools
from collections import OrderedDict
from typing import Generic, TypeVar

T = TypeVar("T")


class EvictionQueue(Generic[T]):
    """What is worth nothing goes first, oldest first. The rest go by GreedyDual.

    An entry's priority is its worth plus a clock, and the clock rises to each priority that is
    evicted. So what is worth a hundred times as much outlasts a hundred cachefuls of the rest, and
    nothing stays for ever. Among equals it is least recently used.
    """

    def __init__(self) -> None:
        self._spare: OrderedDict[T, None] = OrderedDict()
        self._entries: dict[T, tuple[float, int, T]] = {}
        self._heap: list[tuple[float, int, T]] = []
        """`_entries`, and those that have since been removed."""
        self._clock = 0.0
        self._order = itertools.count()

    def priority(self, worth: int) -> float:
        return self._clock + worth

    def age(self, worth: float) -> None:
        self._clock += worth

    def add(self, item: T, worth: int) -> None:
        if not worth:
            self._spare[item] = None
            return
        if len(self._heap) > 2 * len(self._entries):
            self._heap = sorted(self._entries.values())
        entry = self._entries[item] = (self.priority(worth), next(self._order), item)
        heapq.heappush(self._heap, entry)

    def remove(self, item: T) -> None:
        if self._entries.pop(item, None) is None:
            del self._spare[item]

    def next_up_to(self, priority: float) -> T | None:
        """The one to evict, unless its priority is higher. The caller removes it."""
        if self._spare:
            return next(iter(self._spare))
        heap = self._heap
        while heap and self._entries.get(heap[0][2]) is not heap[0]:
            heapq.heappop(heap)
        if not heap or heap[0][0] > priority:
            return None
        self._clock = max(self._clock, heap[0][0])
        return heap[0][2]
