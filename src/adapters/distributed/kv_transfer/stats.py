"""What a connector counts."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

import attrs

from ....domain.cache.spec import CacheSpec
from ....ports.connector import TransferStats


class StatsCounter:
    def __init__(self, specs: Sequence[CacheSpec]) -> None:
        self._bytes_per_token = sum(spec.bytes_per_token for spec in specs)
        self._stats = TransferStats()
        self._lock = threading.Lock()

    def read(self) -> TransferStats:
        with self._lock:
            return attrs.evolve(self._stats)

    def fail(self) -> None:
        with self._lock:
            self._stats.failures += 1

    @contextlib.contextmanager
    def peer(self) -> Iterator[None]:
        with self._lock:
            self._stats.peers += 1
        try:
            yield
        finally:
            with self._lock:
                self._stats.peers -= 1

    @contextlib.contextmanager
    def transfer(self, tokens: range) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        except BaseException:
            self.fail()
            raise
        with self._lock:
            self._stats.transfers += 1
            self._stats.tokens += len(tokens)
            self._stats.bytes += len(tokens) * self._bytes_per_token
            self._stats.seconds += time.monotonic() - start
