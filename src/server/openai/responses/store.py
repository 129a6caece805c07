"""Finished responses, kept in memory for `previous_response_id` and for reading again."""

import threading
from collections import Counter, OrderedDict
from typing import NamedTuple

from ....domain.checks import brief
from ...http.errors import ApiError

# For the bookkeeping around an entry.
_OVERHEAD = 512


class Stored(NamedTuple):
    response: bytes
    items: bytes
    """All its input, earlier responses' included, so that it outlives them."""

    @property
    def size(self) -> int:
        return len(self.response) + len(self.items) + _OVERHEAD


class ResponseStore:
    """When it is full, the owner that holds the most loses what it has used least recently."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[str, OrderedDict[str, Stored]] = {}
        self._sizes: Counter[str] = Counter()
        self._lock = threading.RLock()

    def put(self, owner: str, identifier: str, stored: Stored) -> None:
        if stored.size > self._capacity:
            return
        with self._lock:
            if identifier in self._entries.get(owner, ()):
                self.delete(owner, identifier)
            self._entries.setdefault(owner, OrderedDict())[identifier] = stored
            self._sizes[owner] += stored.size
            while self._sizes.total() > self._capacity:
                ((largest, _),) = self._sizes.most_common(1)
                self.delete(largest, next(iter(self._entries[largest])))

    def get(self, owner: str, identifier: str, field: str | None = None) -> Stored:
        with self._lock:
            if identifier not in self._entries.get(owner, ()):
                raise not_stored(identifier, field)
            self._entries[owner].move_to_end(identifier)
            return self._entries[owner][identifier]

    def delete(self, owner: str, identifier: str) -> None:
        with self._lock:
            self._sizes[owner] -= self.get(owner, identifier).size
            del self._entries[owner][identifier]
            if not self._entries[owner]:
                del self._entries[owner], self._sizes[owner]


def not_stored(identifier: str, field: str | None) -> ApiError:
    reason = f"{brief(identifier)} is not stored. The store keeps only the latest responses."
    cure = " Send the whole conversation, or raise --max-store-bytes." if field else ""
    code = "previous_response_not_found" if field == "previous_response_id" else None
    return ApiError(404, (f"{field}: " if field else "") + reason + cure, field, code)
