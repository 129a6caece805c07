"""Noticing a rank that neither answers nor ends, as when it is stopped or its machine loses power.

Beats come from threads of their own, and the kernels release the GIL, so a long step misses none.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from typing import Any

import torch

from .gloo import FOREVER

BEAT_SECONDS = 1.0
MISSED_BEATS = 20
# Imports, drivers and reads from a slow disk can hold the GIL for long.
_MISSED_WHILE_LOADING = 300
_BEAT_TAG = 2


class Heartbeat:
    """Between rank 0 and each of the others."""

    def __init__(self, group: Any, peers: Collection[int], ended: threading.Event) -> None:
        self.loading = True
        self._group, self._ended = group, ended
        self._missed = dict.fromkeys(peers, 0)

    def jobs(self) -> list[Callable[[], None]]:
        """Each needs a thread, and returns once `ended` is set and the group is severed."""
        return [functools.partial(self._exchange, peer) for peer in self._missed]

    def wait_for_silence(self) -> int | None:
        """The rank that has fallen silent, or None once `ended` is set."""
        # Turns are counted, and not seconds, so a pause of this process is not held against others.
        while not self._ended.wait(BEAT_SECONDS):
            for peer in self._missed:
                self._missed[peer] += 1
                if self._missed[peer] > (_MISSED_WHILE_LOADING if self.loading else MISSED_BEATS):
                    return peer
        return None

    def _exchange(self, peer: int) -> None:
        # A send completes only when its peer receives, so one beat vouches for both ends.
        beat, sends = torch.zeros(1, device="cpu"), peer == 0
        start = self._group.send if sends else self._group.recv
        with contextlib.suppress(RuntimeError):  # a closed socket is noticed elsewhere
            while not self._ended.wait(BEAT_SECONDS if sends else 0):
                start([beat], peer, _BEAT_TAG).wait(FOREVER)
                self._missed[peer] = 0


class StallWatch:
    """Noticing a GPU that hangs in a process whose heart beats. One thread at a time may wait."""

    def __init__(self, ended: threading.Event) -> None:
        self._ended = ended
        self._waiting, self._turns = False, 0

    def __enter__(self) -> None:
        self._waiting, self._turns = True, 0

    def __exit__(self, *error: object) -> None:
        self._waiting = False

    def wait_for_stall(self, seconds: float) -> bool:
        """False once `ended` is set."""
        while not self._ended.wait(BEAT_SECONDS):
            self._turns += self._waiting
            if self._turns * BEAT_SECONDS > seconds:
                return True
        return False
