"""Moving KV with NIXL: a decode rank reads a prefill rank's registered memory.

For each message the prefill rank says over gloo where its bytes lie, so neither side needs to know
how the other's blocks are laid out. A read costs microseconds however short it is, so a side whose
cache would take one for each token goes through a buffer instead.
"""

import base64
import contextlib
import ipaddress
import logging
import os
import secrets
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....domain.errors import HexinferError, one_line
from ....domain.kv_transfer.plan import MESSAGE_BYTES
from .staging import Parcel, Spot, open_staging
from .transport import PATIENCE, Group

NIXL_PROTOCOL = "2"
# Left to itself, UCX reads another process's GPU memory only where it finds NVLink.
_CUDA_SETTINGS = ",CUDA_IPC_ENABLE_GET_ZCOPY=on"
_TAG = 1
_IN_FLIGHT = 4
_PROBE_SECONDS = PATIENCE / 2
_POLL_SECONDS = 0.001
Extents = NDArray[np.int64]
"""[n, 2]: the address and the length of each run of bytes, in wire order."""


class Packing(NamedTuple):
    """Whether each side's messages go through a buffer beside its cache."""

    prefill: bool
    decode: bool


def import_nixl() -> Any:
    # UCX would take SIGHUP as an order to log everything, and outlive its terminal.
    os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
    try:
        import nixl
    except ImportError as error:
        raise HexinferError(
            f"NixlConnector needs NIXL ({error}). Run: pip install 'hexinfer[nixl]'"
        ) from None
    logging.getLogger("nixl").setLevel(logging.WARNING)  # it writes to standard output
    return nixl


class OverNixl:
    """Each link has an agent of its own. Ending that is the one sure way to stop a read."""

    def __init__(
        self,
        group: Group,
        peers: range,
        cache: Sequence[Tensor],
        host: str,
        packing: Packing,
        *,
        sends: bool,
    ) -> None:
        nixl, device = import_nixl(), cache[0].device
        self._group, self._packing, self._sends = group, packing, sends
        self._staging = open_staging(device)
        _enter(device)
        self._place = ("DRAM" if device.type == "cpu" else "VRAM", device.index or 0)
        self._remotes: dict[int, tuple[str, tuple[str, int]]] = {}
        self._probe = cache[0].new_zeros(8)
        # A prefill rank fills one of a peer's two buffers while the peer reads the other.
        count = 2 * len(peers) * packing.prefill if sends else int(packing.decode)
        room = self._staging.buffer_by_cache(count * MESSAGE_BYTES).view(count, MESSAGE_BYTES)
        self._buffers: dict[int, deque[Tensor]] = {
            peer: deque(room[at :: len(peers)] if sends else room) for at, peer in enumerate(peers)
        }
        self._reads: deque[Any] = deque()
        # Its own progress thread would spin on a core for as long as the link lasts.
        config = nixl.nixl_agent_config(enable_prog_thread=False, backends=[])
        self._agent = nixl.nixl_agent(secrets.token_hex(16), config)
        with self._ending_on_error():
            # Over TCP a read is emulated, and UCX aborts the process whose reader has gone.
            settings = "PROTO_EMULATION_ENABLE=n"
            if ipaddress.ip_address(host).is_loopback:  # it would listen on every interface
                settings += ",NET_DEVICES=lo"
            if device.type != "cpu":
                settings += _CUDA_SETTINGS
            self._agent.create_backend("UCX", {"engine_config": settings})
            storages = (each.untyped_storage() for each in (*cache, self._probe, *room))
            regions = {(each.data_ptr(), each.nbytes(), self._place[1], "") for each in storages}
            self._agent.register_memory(sorted(regions), self._place[0])
            self.reaches = (self._let_probe if sends else self._probe_all)(peers)
            """Whether every decode rank can read every prefill rank. All of them agree on it."""

    def move(self, parcels: Iterable[Parcel]) -> None:
        with self._ending_on_error():
            (self._offer if self._sends else self._read)(parcels)

    def close(self) -> None:
        self._reads.clear()
        self._agent = None

    def _let_probe(self, peers: range) -> bool:
        agent = base64.b64encode(self._agent.get_agent_metadata()).decode()
        (memory, device), probe = self._place, self._probe.data_ptr()
        said = {"agent": agent, "memory": memory, "device": device, "probe": probe}
        with self._progressing():
            for peer in peers:
                self._group.say(peer, _TAG, said)
            reports = [self._group.hear(peer, _TAG).flag("reaches", False) for peer in peers]
        for peer in peers:
            self._group.say(peer, _TAG, {"reaches": all(reports)})
        return all(reports)

    def _probe_all(self, peers: range) -> bool:
        introductions, reaches = [self._group.hear(peer, _TAG) for peer in peers], True
        try:
            for peer, said in zip(peers, introductions, strict=True):
                name = self._agent.add_remote_agent(base64.b64decode(said.text("agent")))
                self._remotes[peer] = (name, (said.text("memory"), said.count("device", low=0)))
                addresses = (self._probe.data_ptr(), said.raw("probe"))
                self._start(peer, *(np.array([[at, len(self._probe)]]) for at in addresses))
            self._wait_until_left(0, _PROBE_SECONDS)
        except Exception:
            reaches = False
        for peer in peers:
            self._group.say(peer, _TAG, {"reaches": reaches})
        verdicts = [self._group.hear(peer, _TAG).flag("reaches", False) for peer in peers]
        return all(verdicts)

    def _offer(self, parcels: Iterable[Parcel]) -> None:
        readers = set()
        with self._progressing():
            for spots, nbytes, peer in parcels:
                if (buffer := self._next_buffer(peer, nbytes)) is not None:
                    self._staging.gather(spots, buffer)
                self._group.send_bytes(peer, _TAG, _extents(spots, buffer).tobytes())
                readers.add(peer)
            for peer in sorted(readers):
                self._group.hear(peer, _TAG)
                self._group.say(peer, _TAG, {})

    def _read(self, parcels: Iterable[Parcel]) -> None:
        holders = set()
        for spots, nbytes, peer in parcels:
            said = self._group.receive_bytes(peer, _TAG, most=2 * np.int64().itemsize * nbytes)
            theirs = np.frombuffer(said, np.int64).reshape(-1, 2)
            if theirs[:, 1].min() <= 0 or theirs[:, 1].sum() != nbytes:
                raise ConnectionError(f"The peer's extents are not of {nbytes} bytes.")
            buffer = self._next_buffer(peer, nbytes)
            self._start(peer, *matched(_extents(spots, buffer), theirs))
            # Taking a rank's next message tells it that the buffer of the last is free.
            self._wait_until_left(0 if any(self._packing) else _IN_FLIGHT - 1)
            if buffer is not None:
                self._staging.scatter(spots, buffer)
            holders.add(peer)
        self._wait_until_left(0)
        # A prefill rank that had given up on this one may have reused the blocks.
        for peer in sorted(holders):
            self._group.say(peer, _TAG, {})
            self._group.hear(peer, _TAG)

    def _next_buffer(self, peer: int, nbytes: int) -> Tensor | None:
        """None if the message is read in place, as one page that is larger than a buffer is."""
        if not (buffers := self._buffers[peer]) or nbytes > MESSAGE_BYTES:
            return None
        buffers.rotate()
        return buffers[0][:nbytes]

    def _start(self, peer: int, ours: Extents, theirs: Extents) -> None:
        name, place = self._remotes[peer]
        lists = [
            self._agent.get_xfer_descs(np.insert(each, 2, device, 1).astype(np.uint64), memory)
            for each, (memory, device) in ((ours, self._place), (theirs, place))
        ]
        self._reads.append(self._agent.initialize_xfer("READ", *lists, name))
        self._agent.transfer(self._reads[-1])

    def _wait_until_left(self, count: int, seconds: float = PATIENCE) -> None:
        while len(self._reads) > count:
            deadline = time.monotonic() + seconds
            while (state := self._agent.check_xfer_state(self._reads[0])) == "PROC":
                if time.monotonic() > deadline:
                    raise ConnectionError("Timed out waiting for a read.")
                time.sleep(0)
            if state != "DONE":
                raise ConnectionError("NIXL could not read the peer's cache.")
            self._reads.popleft().release()

    @contextlib.contextmanager
    def _progressing(self) -> Iterator[None]:
        """Reads need nothing of this side, but UCX's connecting does, even after the first."""
        done = threading.Event()

        def progress() -> None:
            _enter(self._probe.device)
            with contextlib.suppress(Exception):  # the reader then times out
                while not done.wait(_POLL_SECONDS):
                    self._agent.get_new_notifs()

        thread = threading.Thread(target=progress, name="hexinfer-kv", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # NIXL's have no base of their own
            traceback.clear_frames(error.__traceback__)  # they would keep the agent
            self.close()
            cause = str(error) if isinstance(error, ConnectionError) else one_line(error)
            raise ConnectionError(cause) from None


def _enter(device: torch.device) -> None:
    """UCX works in the CUDA context of the thread that calls it, and a new thread has none."""
    if device.type != "cpu":
        torch.get_device_module(device).set_device(device)


def _extents(spots: Sequence[Spot], buffer: Tensor | None) -> Extents:
    return extents_of(spots) if buffer is None else np.array([[buffer.data_ptr(), len(buffer)]])


def extents_of(spots: Sequence[Spot]) -> Extents:
    """Rows that follow one another in memory make one extent."""
    parts = []
    for plane, rows in spots:
        numbers, width = rows.on_host.numpy(), plane.shape[-1]
        blocks, within = (0, numbers) if plane.dim() == 2 else np.divmod(numbers, plane.shape[1])
        starts = plane.data_ptr() + blocks * plane.stride(0) + within * width
        firsts = np.flatnonzero(np.diff(starts, prepend=0) != width)
        parts.append(np.stack([starts[firsts], np.diff(firsts, append=len(starts)) * width], 1))
    return np.concatenate(parts)


def matched(first: Extents, second: Extents) -> tuple[Extents, Extents]:
    """The same bytes of both, cut wherever either is."""
    ends = np.union1d(first[:, 1].cumsum(), second[:, 1].cumsum())
    lengths = np.diff(ends, prepend=0)

    def recut(extents: Extents) -> Extents:
        own_ends = extents[:, 1].cumsum()
        at = np.searchsorted(own_ends, ends)
        return np.stack([extents[at].sum(1) - (own_ends[at] - ends) - lengths, lengths], 1)

    return recut(first), recut(second)
