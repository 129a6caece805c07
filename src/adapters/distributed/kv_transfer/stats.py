"""What a connector counts."""

import contextlib
import threading
import time
from collections.abc import Iterator

import attrs

from ....domain.kv_transfer.plan import sent_tokens
from ....ports.connector import TransferStats
from .link import Rank


class StatsCounter:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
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
        layers = zip(self._rank.specs, sent_tokens(tokens, self._rank.windows), strict=True)
        nbytes = sum(spec.bytes_per_token * len(sent) for spec, sent in layers)
        if state := self._rank.state:
            nbytes += self._rank.side.size * sum(spec.bytes for spec in state.layout.specs)
        with self._lock:
            self._stats.transfers += 1
            self._stats.tokens += len(tokens)
            self._stats.bytes += nbytes
            self._stats.seconds += time.monotonic() - start
