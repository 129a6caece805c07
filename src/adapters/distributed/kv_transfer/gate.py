"""The pairing port. Until it proves the secret, a caller gets no thread and no parser."""

import logging
import selectors
import socket
import time
from collections.abc import Iterator

import attrs

from .handshake import (
    GREETING_BYTES,
    MAC_BYTES,
    MAGIC,
    PROOF_SECONDS,
    SAME_SECRET,
    Channel,
    Signer,
    new_greeting,
)

_log = logging.getLogger("hexinfer")
_MOST_UNPROVEN = 128
_QUIET_SECONDS = 60


@attrs.define
class _Caller:
    host: str
    deadline: float
    greeting: bytes = attrs.Factory(new_greeting)
    """Ours, to it."""
    received: bytes = b""


class Gate:
    """One thread's."""

    def __init__(self, listener: socket.socket, secret: str | None) -> None:
        self._listener, self._secret = listener, secret
        self._callers: dict[socket.socket, _Caller] = {}
        self._quiet_until = 0.0
        self._selector = selectors.DefaultSelector()
        listener.setblocking(False)
        self._selector.register(listener, selectors.EVENT_READ, listener)

    def admit(self, seconds: float) -> Iterator[Channel]:
        """Those that prove the secret in that time."""
        end = time.monotonic() + seconds
        while (now := time.monotonic()) < end:
            for key, _ in self._selector.select(end - now):
                if key.data is self._listener:
                    self._accept(end)
                elif key.data in self._callers and (channel := self._advance(key.data)):
                    yield channel
        for connection in [c for c, caller in self._callers.items() if caller.deadline < now]:
            self._forget(connection).close()

    def close(self) -> None:
        for connection in (*self._callers, self._listener):
            connection.close()
        self._selector.close()

    def _accept(self, end: float) -> None:
        try:
            connection, address = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # it has left already
            return
        except OSError:  # out of descriptors: the listener stays ready, so do not spin on it
            time.sleep(max(0, end - time.monotonic()))
            return
        # The oldest makes room, so that idle connections keep no peer out.
        if len(self._callers) >= _MOST_UNPROVEN:
            self._forget(next(iter(self._callers))).close()
        connection.setblocking(False)
        self._callers[connection] = _Caller(address[0], time.monotonic() + PROOF_SECONDS)
        self._selector.register(connection, selectors.EVENT_READ, connection)

    def _advance(self, connection: socket.socket) -> Channel | None:
        """Our answers are so short that sending them never waits."""
        caller = self._callers[connection]
        wanted = GREETING_BYTES + (MAC_BYTES if len(caller.received) >= GREETING_BYTES else 0)
        try:
            part = connection.recv(wanted - len(caller.received))
            caller.received += part
            if not part or not MAGIC.startswith(caller.received[: len(MAGIC)]):
                raise ConnectionError
            if len(caller.received) == GREETING_BYTES:
                connection.sendall(caller.greeting)
            elif len(caller.received) == wanted:
                channel = self._judge(connection, caller)
                self._forget(connection)
                return channel
        except OSError:
            self._forget(connection).close()
        return None

    def _judge(self, connection: socket.socket, caller: _Caller) -> Channel:
        greeting, proof = caller.received[:GREETING_BYTES], caller.received[GREETING_BYTES:]
        signer = Signer(self._secret, greeting + caller.greeting, calls=False)
        if signer.verify(proof):
            connection.sendall(signer.sign())
            return Channel(connection, signer, caller.host)
        if (now := time.monotonic()) >= self._quiet_until:  # nobody can fill the log
            self._quiet_until = now + _QUIET_SECONDS
            _log.warning("Refused %s, which has another secret. %s", caller.host, SAME_SECRET)
        connection.sendall(bytes(MAC_BYTES))  # no proof, so that it can say why in its own log
        raise ConnectionError

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._callers[connection]
        self._selector.unregister(connection)
        return connection
