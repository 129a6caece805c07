"""Stand-alone gloo groups."""

import contextlib
import os
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

FOREVER = timedelta(days=3650)
LOOPBACK = "127.0.0.1"
_UNSENT_TAG = 2**20


@contextlib.contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started meanwhile do not preempt others when they wake.

    gloo's socket thread spins while another holds a connection's lock. If it has preempted that
    one, it spins for a whole time slice.
    """
    changed = False
    with contextlib.suppress(AttributeError, OSError):  # Linux alone has the policy
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            changed = True
    try:
        yield
    finally:
        if changed:
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@_polite_threads()
def open_gloo(store: dist.Store, rank: int, size: int, host: str | None, timeout: timedelta) -> Any:
    """It listens on `host`; with None, where `GLOO_SOCKET_IFNAME` or the host's name says."""
    gloo: Any = dist.ProcessGroupGloo  # its stubs leave out the operations
    if host is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def sever(group: Any) -> None:
    """Fails whatever waits on the group, here and on its peers.

    gloo has no abort, but it closes all of a group's connections when one wait times out.
    """
    for peer in range(group.size()):
        if peer != group.rank():
            with contextlib.suppress(RuntimeError):
                group.recv([torch.zeros(1)], peer, _UNSENT_TAG).wait(timedelta(milliseconds=1))
