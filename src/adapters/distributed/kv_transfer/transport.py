"""torch.distributed between unrelated processes: a store to meet at, and gloo groups of our own."""

import contextlib
import ipaddress
import json
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed import PrefixStore, Store, TCPStore

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.kv_transfer.pairing import Address, read_json
from ....domain.planning.options import EngineOptions
from ..gloo import open_gloo, sever

PATIENCE = 10.0
"""Seconds that a peer gets for any one message."""
FOREVER = 1e8

_CONNECT_SECONDS = 2
_MOST_JSON_BYTES = 16 << 20


@contextlib.contextmanager
def connection_errors() -> Iterator[None]:
    """torch reports a lost peer as a RuntimeError, with a source path and a page of advice."""
    try:
        yield
    except (RuntimeError, OSError, UnicodeError) as error:
        line = re.sub(r"^\[[^\]]*\] ", "", str(error).partition("\n")[0])
        raise ConnectionError(f"{line.partition('. ')[0].rstrip('.')}.") from None


def claim_address(options: EngineOptions) -> socket.socket:
    """A prefill server's listening socket."""
    host, port = options.kv_host, options.kv_port
    try:
        family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        address = ipaddress.ip_address(where[0])
        if address.is_unspecified:
            raise OSError("it must be one of this machine's addresses, not all of them")
        if not (address.is_loopback or options.kv_peers):
            raise HexinferError(
                f"--kv-host {host} can be reached from other machines. "
                "List the decode servers' hosts in --kv-peers."
            )
        return socket.create_server(where, family=family)
    except (OSError, UnicodeError) as error:
        raise HexinferError(
            f"Cannot listen for KV peers on {Address(host, port)}: {error}. "
            "Change --kv-host or --kv-port."
        ) from None


def open_store(listener: socket.socket) -> tuple[TCPStore, Address]:
    """Takes the socket over. Left to itself, a `TCPStore` listens on every interface."""
    address = Address(*listener.getsockname()[:2])
    store = TCPStore(
        *address,
        is_master=True,
        timeout=timedelta(seconds=PATIENCE),
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    return store, address


def dial(address: Address) -> tuple[Store, str]:
    """A client of the store there, and our own address on the way to it."""
    with connection_errors():
        # torch would keep trying a closed port, and fill the log.
        with socket.create_connection(address, _CONNECT_SECONDS) as probe:
            ours, theirs = probe.getsockname()[0], probe.getpeername()[0]
        try:
            store = TCPStore(theirs, address.port, timeout=timedelta(seconds=_CONNECT_SECONDS))
        except RuntimeError as error:
            if "Ping failed" not in str(error):
                raise
            raise HexinferError(
                "Something else answers there. Give the prefill server's --kv-port, not its --port."
            ) from None
        store.set_timeout(timedelta(seconds=PATIENCE))
    return store, ours


def put(store: Store, key: str, values: Mapping[str, object]) -> None:
    with connection_errors():
        store.set(key, json.dumps(values))


def get(store: Store, key: str, source: str) -> Fields:
    with connection_errors():
        data = store.get(key)
    return read_json(data, source)


class Group:
    """Point-to-point messages. One thread at a time may use a tag, and any may call `close`."""

    def __init__(
        self,
        store: Store,
        name: str,
        rank: int,
        size: int,
        host: str | None,
        seconds: float = PATIENCE,
    ) -> None:
        self.rank, self.size = rank, size
        with connection_errors():
            timeout = timedelta(seconds=seconds)
            self._group = open_gloo(PrefixStore(name, store), rank, size, host, timeout)

    def start(self, data: Tensor, other: int, tag: int, *, send: bool) -> Callable[[float], None]:
        """Returns what waits for it, for so many seconds. A timeout closes the group."""
        with connection_errors():
            begin = self._group.send if send else self._group.recv
            work = begin([data], other, tag)

        def wait(seconds: float) -> None:
            with connection_errors():
                work.wait(timedelta(seconds=seconds))

        return wait

    def say(
        self, other: int, tag: int, values: Mapping[str, object], seconds: float = PATIENCE
    ) -> None:
        text = bytearray(json.dumps(values).encode())
        for part in (bytearray(len(text).to_bytes(8, "little")), text):
            self.start(torch.frombuffer(part, dtype=torch.uint8), other, tag, send=True)(seconds)

    def hear(self, other: int, tag: int, seconds: float = PATIENCE) -> Fields:
        length = int.from_bytes(self._read(8, other, tag, seconds), "little")
        if not 0 < length <= _MOST_JSON_BYTES:
            raise HexinferError(f"The peer announced a message of {length} bytes.")
        return read_json(self._read(length, other, tag, seconds), "The peer's message")

    def close(self) -> None:
        """Fails every wait, here and on the other ranks. Nothing is written afterwards."""
        sever(self._group)

    def _read(self, length: int, other: int, tag: int, seconds: float) -> bytearray:
        data = bytearray(length)
        self.start(torch.frombuffer(data, dtype=torch.uint8), other, tag, send=False)(seconds)
        return data
