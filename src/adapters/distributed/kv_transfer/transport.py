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
from ..channel import as_tensor
from ..gloo import open_gloo, sever

PATIENCE = 10.0
"""Seconds that a peer gets for any one message."""
FOREVER = 1e8
CONNECT_SECONDS = 2
MOST_JSON_BYTES = 16 << 20


@contextlib.contextmanager
def connection_errors() -> Iterator[None]:
    """torch reports a lost peer as a RuntimeError, with a source path and a page of advice."""
    try:
        yield
    except (RuntimeError, OSError, UnicodeError) as error:
        line = re.sub(r"^\[[^\]]*\] ", "", str(error).partition("\n")[0])
        raise ConnectionError(f"{line.partition('. ')[0].rstrip('.')}.") from None


def require_secret(secret: str | None, flag: str, host: str) -> None:
    if secret is None and not _is_loopback(host):
        raise HexinferError(
            f"{flag} {host} is not loopback, so KV needs a shared secret. Give both servers the "
            "same --kv-secret or HEXINFER_KV_SECRET, or the same --api-key."
        )


def _is_loopback(host: str) -> bool:
    try:
        found = socket.getaddrinfo(host, None)
    except (OSError, UnicodeError):  # a machine that is not up yet
        return False
    return all(ipaddress.ip_address(each[4][0]).is_loopback for each in found)


def check_peers(options: EngineOptions) -> None:
    """A decode server's."""
    for peer in options.kv_peers:
        require_secret(options.kv_secret, "--kv-peers", Address.parse("kv_peers", peer).host)


def claim_address(options: EngineOptions) -> socket.socket:
    """A prefill server's listening socket."""
    host, port = options.kv_host, options.kv_port
    try:
        family, _, _, _, where = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        address = ipaddress.ip_address(where[0])
        if address.is_unspecified:
            raise OSError("it must be one of this machine's addresses, not all of them")
        require_secret(options.kv_secret, "--kv-host", str(address))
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


def open_store(host: str) -> tuple[TCPStore, Address]:
    """On a free port. Left to itself, a `TCPStore` listens on every interface."""
    with connection_errors():
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, 0), family=family)
        address = Address(host, listener.getsockname()[1])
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
        with socket.create_connection(address, CONNECT_SECONDS) as probe:
            ours = probe.getsockname()[0]
        store = TCPStore(*address, timeout=timedelta(seconds=CONNECT_SECONDS))
        store.set_timeout(timedelta(seconds=PATIENCE))
    return store, ours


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
        self.send_bytes(other, tag, json.dumps(values).encode(), seconds)

    def hear(self, other: int, tag: int, seconds: float = PATIENCE) -> Fields:
        return read_json(self.receive_bytes(other, tag, seconds), "The peer's message")

    def send_bytes(self, other: int, tag: int, data: bytes, seconds: float = PATIENCE) -> None:
        for part in (len(data).to_bytes(8, "little"), data):
            self.start(as_tensor(part), other, tag, send=True)(seconds)

    def receive_bytes(
        self, other: int, tag: int, seconds: float = PATIENCE, *, most: int = MOST_JSON_BYTES
    ) -> bytearray:
        length = int.from_bytes(self._read(8, other, tag, seconds), "little")
        if not 0 < length <= most:
            raise HexinferError(f"The peer announced a message of {length} bytes.")
        return self._read(length, other, tag, seconds)

    def close(self) -> None:
        """Fails every wait, here and on the other ranks. Nothing is written afterwards."""
        sever(self._group)

    def _read(self, length: int, other: int, tag: int, seconds: float) -> bytearray:
        data = bytearray(length)
        self.start(torch.frombuffer(data, dtype=torch.uint8), other, tag, send=False)(seconds)
        return data
