"""The ranks port: gloo between the hosts, and NCCL or XCCL between GPUs.

A thread for each peer waits on a message that comes only when rank 0 closes. So the end of a
process, which closes its sockets, is seen at once, whatever the others are doing.
"""

import contextlib
import functools
import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ...domain.errors import HexinferError, RankError, one_line
from ...ports import Device
from ...ports.collective import Collective
from .channel import LENGTH_BYTES, Channel, as_tensor
from .collectives import GlooCollective, TorchCollective
from .gloo import FOREVER, LOOPBACK, open_gloo, sever
from .heartbeat import Heartbeat, StallWatch

_log = logging.getLogger("hexinfer")
MEETING_TIMEOUT = timedelta(seconds=60)
# For a rank whose heart beats, and whose step never ends. A CPU's step can take many minutes.
STEP_TIMEOUT = timedelta(hours=1)
_DEVICE_TIMEOUT = timedelta(minutes=5)
_THREAD = "hexinfer-rank"
_FAREWELL_TAG = 1
_STARTED, _FAILED = b"+", b"-"
_VERDICT_SECONDS = 2.0
_ABORT_SECONDS = 10.0
_POLL_SECONDS = 0.005


class TorchRanks:
    def __init__(
        self,
        store: dist.Store,
        rank: int,
        size: int,
        *,
        neighbours: int,
        host: str | None,
        stages: int = 1,
        on_failure: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_failure` is called once, from any thread, when the ranks can no longer work."""
        self.rank, self.size, self.neighbours = rank, size, neighbours
        self.store, self.host, self._on_failure = store, host, on_failure
        self._process = os.getpid()
        self._reason: str | None = None
        self.closed = self._refused = False
        self._ended, self._lock = threading.Event(), threading.Lock()
        self._device_group: Any = None
        self._aborting: threading.Thread | None = None

        self._groups: list[Any] = []

        def group(name: str, members: Sequence[int], timeout: timedelta) -> Any:
            where = (dist.PrefixStore(name, store), members.index(rank), len(members))
            self._groups.append(open_gloo(*where, host, timeout))
            return self._groups[-1]

        # A timeout covers connecting too, so the group that has a short one goes first.
        self._life = group("life", range(size), MEETING_TIMEOUT)
        # Start-up waits as long as loading takes, and a follower as long as the engine is idle.
        self._control = group("control", range(size), FOREVER)
        # All take rank 0's word, so that ranks which differ still meet, and can be told so.
        width = size // int(self._gather_bytes(str(stages).encode())[0])
        self._stage = range(rank - rank % width, rank - rank % width + width)
        steps = group(f"steps/{rank // width}", self._stage, FOREVER if rank else STEP_TIMEOUT)
        self._hosts = GlooCollective(steps, self._guard)
        self._orders = Channel(self._hosts)
        # By sender.
        self._ring = {
            sender: Channel(GlooCollective(group(f"ring/{sender}", pair, FOREVER), self._guard))
            for sender in range(size if width < size else 0)
            if rank in (pair := (sender, (sender + width) % size))
        }
        self._inbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        peers = [0] if rank else range(1, size)
        self._heartbeat = Heartbeat(self._life, peers, self._ended)
        jobs = self._heartbeat.jobs()
        jobs += [functools.partial(self._watch, peer) for peer in peers]
        if self._ring:
            jobs.append(functools.partial(self._listen, self._ring[(rank - width) % size]))
        # Rank 0 may be suspended at its terminal. If all the ranks are on its machine, they wait.
        if rank == 0 or neighbours < size:
            jobs.append(self._watch_beats)
        self._stalls = StallWatch(self._ended)
        self._watchers = [threading.Thread(target=job, name=_THREAD, daemon=True) for job in jobs]
        for watcher in self._watchers:
            watcher.start()

    @property
    def failure(self) -> HexinferError | None:
        if self._reason is None:
            return None
        return RankError(f"{self._reason} The engine cannot go on: start it again.")

    def share(self, data: bytes) -> list[bytes]:
        shared = self._gather_bytes(_STARTED + data)
        for rank, each in enumerate(shared):
            if each.startswith(_FAILED):
                self._refused = True
                raise HexinferError(f"On rank {rank}: {each[1:].decode(errors='replace')}")
        return [each[1:] for each in shared]

    def report(self, message: str) -> None:
        """Has rank 0's next `share` raise a follower's error, and waits for it to close."""
        if not self._refused:
            with contextlib.suppress(HexinferError):
                self._gather_bytes(_FAILED + message.encode(errors="replace"))
        self._ended.wait()

    def connect(self, device: Device) -> Collective:
        where = device.torch_device
        if where.type == "cpu":
            return self._hosts
        library = dist.Backend.default_device_backend_map.get(where.type, "none")
        backend = getattr(dist, f"ProcessGroup{library.upper()}", None)
        if backend is None:
            raise HexinferError(
                f"torch {torch.__version__} has no collectives that hexinfer knows for "
                f"{where.type} devices. Run with --tensor-parallel-size 1."
            )
        self.share(b"")  # the next calls would wait for a rank that has failed
        with self._guard(), _nccl_interface("lo" if self.host == LOOPBACK else None):
            options = backend.Options()
            options._timeout = _DEVICE_TIMEOUT
            store = dist.PrefixStore(f"device/{self._stage.start}", self.store)
            place = (self._stage.index(self.rank), len(self._stage))
            self._device_group = backend(store, *place, options)
            self._device_group.allreduce([torch.zeros(1, device=where)]).wait()  # it connects now
        self._watchers.append(
            threading.Thread(target=self._watch_device, name=_THREAD, daemon=True)
        )
        self._watchers[-1].start()
        return TorchCollective(self._device_group, self._guard)

    def mark_loaded(self) -> None:
        self._heartbeat.loading = False

    def awaiting_device(self) -> StallWatch:
        return self._stalls

    def send(self, order: bytes) -> None:
        self._orders.send(order)

    def receive(self) -> bytes:
        return self._orders.receive()

    def pass_on(self, message: bytes) -> None:
        self._ring[self.rank].send(message)

    def take(self) -> bytes:
        try:
            message = self._inbox.get(timeout=None if self.rank else STEP_TIMEOUT.total_seconds())
        except queue.Empty:
            self.abort("A step has not come back from the pipeline.")
            message = None
        if message is None:
            self._inbox.put(None)
            raise self._why_ended()
        return message

    def abort(self, reason: str) -> None:
        if self._end(reason):
            self._on_failure()

    def close(self) -> None:
        """Rank 0 tells the others to end."""
        if os.getpid() != self._process:  # a forked child has neither the threads nor the ranks
            return
        if self.rank == 0 and not self._ended.is_set():
            self.closed = True
            for peer in range(1, self.size):
                with contextlib.suppress(RuntimeError):
                    farewell = self._life.send([as_tensor(b"\0")], peer, _FAREWELL_TAG)
                    farewell.wait(timedelta(seconds=_VERDICT_SECONDS))
        self._end(None)
        # Python aborts if it shuts down around a thread that is inside gloo.
        for watcher in self._watchers:
            if watcher is not threading.current_thread():
                watcher.join()
        if self._aborting:
            self._aborting.join(_ABORT_SECONDS)

    def _watch(self, peer: int) -> None:
        try:
            self._life.recv([as_tensor(b"\0")], peer, _FAREWELL_TAG).wait(FOREVER)
            self.closed = True
        except RuntimeError:
            pass
        if self.rank:
            self._end(None if self.closed else "Rank 0 has gone, or has lost another rank.")
        elif not self.closed:
            self.abort(f"Rank {peer} of {self.size} has gone: it was killed, or it failed.")

    def _listen(self, before: Channel) -> None:
        """Stages that each waited for the next to listen would wait in a circle."""
        with contextlib.suppress(HexinferError):
            while True:
                self._inbox.put(before.receive())
        self._inbox.put(None)

    def _watch_beats(self) -> None:
        if (peer := self._heartbeat.wait_for_silence()) is not None:
            self.abort(
                f"Rank {peer} of {self.size} has stopped answering: it is frozen or cut off."
            )

    def _watch_device(self) -> None:
        if self._stalls.wait_for_stall(seconds := _DEVICE_TIMEOUT.total_seconds()):
            self.abort(f"A step has not ended in {seconds:.0f} s: a GPU or its link has hung.")

    def _end(self, reason: str | None) -> bool:
        """Wakes whatever waits for another rank. Returns whether it was the first to."""
        with self._lock:
            if self._ended.is_set():
                return False
            self._reason = reason
            self._ended.set()
        if self._device_group is not None:
            aborting = threading.Thread(target=self._abort_device, name=_THREAD, daemon=True)
            aborting.start()
            self._aborting = aborting
        for group in self._groups:
            sever(group)
        return True

    def _abort_device(self) -> None:
        """NCCL frees its kernels at once, but returns only when no graph holds any."""
        with contextlib.suppress(RuntimeError, AttributeError):  # older torch has no abort
            self._device_group.abort()

    @contextlib.contextmanager
    def _guard(self) -> Iterator[None]:
        if not self._ended.is_set():
            try:
                yield
                return
            except RuntimeError as error:
                # A watcher can say which rank it was.
                if not self._ended.wait(_VERDICT_SECONDS):
                    # It names addresses, which are for the log and not for clients.
                    _log.error("An exchange between ranks failed. %s", one_line(error))
                    self.abort(f"Rank {self.rank} lost touch with the others.")
        raise self._why_ended()

    def _why_ended(self) -> HexinferError:
        return self.failure or HexinferError("Rank 0 has closed the engine.")

    def _gather_bytes(self, data: bytes) -> list[bytes]:
        lengths = self._gather_equal(len(data).to_bytes(LENGTH_BYTES, "little"))
        sizes = [int.from_bytes(length, "little") for length in lengths]
        padded = self._gather_equal(data.ljust(max(sizes)))
        return [each[:size] for each, size in zip(padded, sizes, strict=True)]

    def _gather_equal(self, data: bytes) -> list[bytes]:
        parts = [as_tensor(data) for _ in range(self.size)]
        with self._guard():
            work = self._control.allgather([parts], [as_tensor(data)])
            while not work.is_completed():  # its own wait is deaf to Ctrl-C
                time.sleep(_POLL_SECONDS)
            work.wait()
        return [part.numpy().tobytes() for part in parts]


@contextlib.contextmanager
def _nccl_interface(name: str | None) -> Iterator[None]:
    """NCCL takes the interface to listen on from the environment alone."""
    variable = "NCCL_SOCKET_IFNAME"
    if name is None or variable in os.environ:
        yield
        return
    os.environ[variable] = name
    try:
        yield
    finally:
        del os.environ[variable]
