"""Challenge and response on the pairing port, and the signed messages that follow.

The caller proves the secret first, so that a stranger gets nothing to test guesses against.
"""

import hmac
import json
import secrets
import socket
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from ....domain.kv_transfer.pairing import Address, read_json
from .transport import CONNECT_SECONDS, MOST_JSON_BYTES, PATIENCE, connection_errors, require_secret

# The first byte has an HTTP server refuse it at once.
MAGIC = b"\0hexinfer-kv/1\r\n"
_CHALLENGE_BYTES = 32
GREETING_BYTES = len(MAGIC) + _CHALLENGE_BYTES
MAC_BYTES = 32
PROOF_SECONDS = 5.0
SAME_SECRET = "Give both the same --kv-secret, or the same --api-key."
_LENGTH_BYTES = 8


def new_greeting() -> bytes:
    return MAGIC + secrets.token_bytes(_CHALLENGE_BYTES)


class Signer:
    """One side's MACs on one connection. None is of use to the other side, or a second time."""

    def __init__(self, secret: str | None, greetings: bytes, *, calls: bool) -> None:
        """`greetings` has the caller's first."""
        shared = (secret or "").encode(errors="surrogatepass")
        self._key = hmac.digest(shared, greetings, "sha256")
        self._own, self._other = (b"D", b"P") if calls else (b"P", b"D")
        self._counts = {self._own: 0, self._other: 0}

    def sign(self, text: bytes = b"") -> bytes:
        """The first, of no text, is the proof."""
        return self._next(self._own, text)

    def verify(self, mac: bytes, text: bytes = b"") -> bool:
        return hmac.compare_digest(mac, self._next(self._other, text))

    def _next(self, role: bytes, text: bytes) -> bytes:
        number = self._counts[role].to_bytes(_LENGTH_BYTES, "little")
        self._counts[role] += 1
        return hmac.digest(self._key, role + number + text, "sha256")


class Channel:
    """To a peer that has proved the secret."""

    def __init__(self, connection: socket.socket, signer: Signer, host: str) -> None:
        self._connection, self._signer, self.host = connection, signer, host

    def say(self, values: Mapping[str, object]) -> None:
        text = json.dumps(values).encode()
        length = len(text).to_bytes(_LENGTH_BYTES, "little")
        with connection_errors():
            self._connection.settimeout(PATIENCE)
            self._connection.sendall(length + self._signer.sign(text) + text)

    def hear(self, source: str) -> Fields:
        length = int.from_bytes(_read(self._connection, _LENGTH_BYTES, PATIENCE), "little")
        if length > MOST_JSON_BYTES:
            raise HexinferError(f"The peer announced a message of {length} bytes.")
        signed = _read(self._connection, MAC_BYTES + length, PATIENCE)
        if not self._signer.verify(signed[:MAC_BYTES], signed[MAC_BYTES:]):
            raise HexinferError(f"{source} was changed on its way. Check the network.")
        return read_json(signed[MAC_BYTES:], source)

    def close(self) -> None:
        self._connection.close()


@contextmanager
def call(address: Address, secret: str | None) -> Iterator[Channel]:
    """A decode server's side. `Gate` is the other."""
    with connection_errors():
        connection = socket.create_connection(address, CONNECT_SECONDS)
    with connection:
        with connection_errors():
            host, ours = connection.getpeername()[0], new_greeting()
            require_secret(secret, "--kv-peers", host)  # a name may have moved since the start
            connection.sendall(ours)
            if _read(connection, len(MAGIC), PROOF_SECONDS) != MAGIC:
                raise HexinferError(
                    "Something else answers there. Give the prefill server's --kv-port, not its "
                    "--port, and run the same release of hexinfer on both."
                )
            theirs = MAGIC + _read(connection, _CHALLENGE_BYTES, PROOF_SECONDS)
            signer = Signer(secret, ours + theirs, calls=True)
            connection.sendall(signer.sign())
        if not signer.verify(_read(connection, MAC_BYTES, PROOF_SECONDS)):
            raise HexinferError(f"The two sides differ in their secret. {SAME_SECRET}")
        yield Channel(connection, signer, host)


def _read(connection: socket.socket, count: int, seconds: float) -> bytes:
    """The time is for all of it, however it trickles in."""
    data, deadline = bytearray(), time.monotonic() + seconds
    with connection_errors():
        while len(data) < count:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError("timed out")
            connection.settimeout(left)
            if not (part := connection.recv(count - len(data))):
                raise ConnectionError("The peer closed the connection.")
            data += part
    return bytes(data)
