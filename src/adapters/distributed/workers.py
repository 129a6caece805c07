"""Ranks on this machine: rank 0 starts a process for each of the others, and outlives them all."""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ...domain.errors import HexinferError, one_line
from .gloo import LOOPBACK
from .group import MEETING_TIMEOUT, TorchRanks

_JOB_VERSION = 1
_EXIT_SECONDS = 5
_POLL_SECONDS = 0.02
_Process = subprocess.Popen[bytes]


@contextlib.contextmanager
def local_workers(
    module: str, size: int, stages: int, threads: int | None, job: Mapping[str, object]
) -> Iterator[TorchRanks]:
    """Runs `module` as each rank above 0. That calls `read_job`, and then `join_parent`.

    `threads` is each rank's share of the cores, if the ranks compute on them.
    """
    with contextlib.ExitStack() as stack:
        # The store would listen on every interface, unless it is handed a socket.
        listener = socket.create_server((LOOPBACK, 0))
        port = listener.getsockname()[1]
        store = dist.TCPStore(
            LOOPBACK,
            port,
            is_master=True,
            timeout=MEETING_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        workers: list[_Process] = []
        stack.callback(_stop, workers, os.getpid())
        for rank in range(1, size):
            place = {"version": _JOB_VERSION, "parent": os.getpid(), "port": port, "rank": rank}
            workers.append(_start(module, threads or 1, {**job, **place, "size": size}))
        _await_arrival(store, workers)
        try:
            ranks = TorchRanks(
                store,
                0,
                size,
                neighbours=size,
                host=LOOPBACK,
                stages=stages,
                on_failure=lambda: _kill(workers),
            )
        except RuntimeError as error:
            raise HexinferError(f"The ranks could not meet ({one_line(error)}).") from None
        stack.callback(ranks.close)
        # gloo copies with torch's threads, which would take the other ranks' cores.
        if threads and threads < torch.get_num_threads():
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        yield ranks


def read_job() -> dict[str, Any]:
    """From here on, this process ends when its parent does."""
    job: dict[str, Any] = json.loads(sys.stdin.buffer.readline() or "{}")
    if job.get("version") != _JOB_VERSION:
        raise SystemExit("This module is started by --tensor-parallel-size, and not by hand.")
    threading.Thread(target=_end_with, args=(job["parent"],), daemon=True).start()
    return job


def join_parent(job: Mapping[str, Any]) -> TorchRanks:
    rank, size = job["rank"], job["size"]
    store = dist.TCPStore(LOOPBACK, job["port"], timeout=MEETING_TIMEOUT)
    store.set(f"arrived/{rank}", "")
    while not store.check(["all arrived"]):
        time.sleep(_POLL_SECONDS)
    return TorchRanks(store, rank, size, neighbours=size, host=LOOPBACK)


def _start(module: str, threads: int, job: Mapping[str, object]) -> _Process:
    paths = os.pathsep.join(path or os.curdir for path in sys.path)
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            env=os.environ | {"PYTHONPATH": paths, "OMP_NUM_THREADS": str(threads)},
            start_new_session=True,  # a terminal's Ctrl-C is for rank 0 alone
        )
    except OSError as error:
        raise HexinferError(f"Rank {job['rank']} could not be started ({error}).") from None
    assert process.stdin is not None
    with contextlib.suppress(BrokenPipeError):  # its early end is reported with its status
        process.stdin.write(json.dumps(job).encode() + b"\n")
    return process


def _await_arrival(store: dist.Store, workers: Sequence[_Process]) -> None:
    while not store.check([f"arrived/{rank + 1}" for rank in range(len(workers))]):
        for rank, worker in enumerate(workers, start=1):
            if (status := worker.poll()) is not None:
                raise HexinferError(
                    f"Rank {rank} ended with status {status} as it started. "
                    "Its own message, if it left one, is above."
                )
        time.sleep(_POLL_SECONDS)
    store.set("all arrived", "")


def _stop(workers: Sequence[_Process], parent: int) -> None:
    if os.getpid() != parent:
        return
    for worker in workers:
        assert worker.stdin is not None
        worker.stdin.close()
    deadline = time.monotonic() + _EXIT_SECONDS
    with contextlib.suppress(subprocess.TimeoutExpired):
        for worker in workers:
            worker.wait(deadline - time.monotonic())
    _kill(workers)


def _kill(workers: Sequence[_Process]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.wait()


def _end_with(parent: int) -> None:
    # The pipe closes with the parent, unless a child that it forked still holds it.
    while os.getppid() == parent and not select.select([sys.stdin], [], [], 1)[0]:
        pass
    os._exit(0)
