"""Rank 0 of a prefill server: it answers those that its gate admits, and sends what they pull."""

import contextlib
import functools
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Sequence

import attrs
from torch.distributed import Store

from ....domain.cache.resume import state_transfer_end
from ....domain.checks import brief, whole_number
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.kv_transfer.pairing import Address, Hello, read_id
from ....domain.planning.options import EngineOptions
from ....ports.connector import TransferName, TransferStats
from .gate import Gate
from .handshake import Channel
from .leases import Held, Leases
from .link import Meeting
from .stats import StatsCounter
from .transport import PATIENCE, claim_address, open_store
from .worker import Pairing, TransferWorker

_log = logging.getLogger("hexinfer")
_TICK_SECONDS = 0.1
_SILENCE_SECONDS = 3 * PATIENCE
_MOST_PEERS = 256
_OTHER_PROMPT = "It holds another prompt, or has another cache_salt."
_NOT_HELD = "It is not held, or has expired, or was asked for with another API key."


class PrefillConnector:
    def __init__(self, worker: TransferWorker, hello: Hello, options: EngineOptions) -> None:
        self._worker, self._hello = worker, hello
        self._leases, self._counter = Leases(options.kv_lease), StatsCounter(worker.rank)
        self._places = threading.Semaphore(_MOST_PEERS)
        self._last_refusal = ""
        self._hosts = [Address.parse("kv_peers", peer).host for peer in options.kv_peers]
        listener = claim_address(options)
        self._address = Address(*listener.getsockname()[:2])
        worker.spawn(functools.partial(self._watch, Gate(listener, options.kv_secret)))

    @property
    def engine_id(self) -> str:
        return self._hello.engine_id

    @property
    def address(self) -> str:
        return str(self._address)

    def hold(
        self,
        name: TransferName,
        digest: str,
        tokens: int,
        blocks: Sequence[int],
        release: Callable[[], None],
    ) -> None:
        self._leases.add(name, Held(digest, tokens, blocks, release))

    def release(self, name: TransferName) -> None:
        self._leases.release(name)

    def stats(self) -> TransferStats:
        leases = self._leases
        return attrs.evolve(self._counter.read(), held=len(leases), expired=leases.expired)

    def close(self) -> None:
        self._worker.close()

    def _watch(self, gate: Gate) -> None:
        with contextlib.closing(gate):
            while not self._worker.closed.is_set():
                self._leases.expire()
                for channel in gate.admit(_TICK_SECONDS):
                    if self._places.acquire(blocking=False):
                        self._worker.spawn(functools.partial(self._host, channel))
                    else:
                        channel.close()

    def _host(self, channel: Channel) -> None:
        try:
            with contextlib.closing(channel):
                store, meeting = self._answer(channel)
            with self._worker.pair(meeting) as pairing, self._counter.peer():
                order = pairing.hear(_SILENCE_SECONDS)
                # The peer speaks once all its ranks have met ours, so the store's port can close.
                del store
                while True:
                    self._serve(pairing, order)
                    order = pairing.hear(_SILENCE_SECONDS)
        except HexinferError as error:
            if str(error) != self._last_refusal:  # the peer keeps trying
                _log.warning("Refused a decode server. %s", error)
            self._last_refusal = str(error)
        except ConnectionError as error:
            if not self._worker.closed.is_set():
                _log.warning("Lost a decode server. %s", error)
        finally:
            self._places.release()

    def _answer(self, channel: Channel) -> tuple[Store, Meeting]:
        try:
            peer = Hello.read(channel.hear("The peer's hello"))
            self._check_host(channel.host)
            self._hello.check(peer)
        except HexinferError as error:
            channel.say(self._hello.as_json() | {"refusal": str(error)})
            raise
        store, address = open_store(self._address.host)
        meeting = Meeting(address, secrets.token_hex(16), peer.side)
        channel.say(self._hello.as_json() | {"port": address.port, "group": meeting.name})
        return store, meeting

    def _check_host(self, host: str) -> None:
        listed = set()
        for name in self._hosts:
            with contextlib.suppress(OSError, UnicodeError):  # its machine may not be up yet
                listed |= {found[4][0] for found in socket.getaddrinfo(name, None)}
        if self._hosts and host not in listed:
            raise HexinferError(f"Add {brief(host)} to the prefill server's --kv-peers.")

    def _serve(self, pairing: Pairing, order: Fields) -> None:
        op = order.text("op")
        if op == "pull":
            self._send(pairing, order)
        elif op == "release":
            prompt = order.count("prompt", low=0) if order.has("prompt") else None
            self._leases.release(TransferName(read_id(order, "transfer_id"), prompt))
        elif op != "ping":
            raise HexinferError(f"The peer sent the unknown op {brief(op)}.")

    def _send(self, pairing: Pairing, order: Fields) -> None:
        name = TransferName(read_id(order, "transfer_id"), order.count("prompt", low=0))
        held = self._leases.claim(name)
        try:
            if held is None or held.digest != order.text("digest"):
                self._counter.fail()
                pairing.say({"refusal": _OTHER_PROMPT if held else _NOT_HELD})
                return
            rank, ends = self._worker.rank, (1, held.tokens)
            if rank.state:  # it is that of one position
                ends = (state_transfer_end(held.tokens, rank.side.block_size),) * 2
            end = whole_number("The peer's end", order.raw("end"), *ends)
            first = whole_number("The peer's first", order.raw("first"), 0, end - 1)
            with self._counter.transfer(range(first, end)):
                pairing.say({})
                pairing.move(range(first, end), held.blocks)
        finally:
            if held:
                held.release()
