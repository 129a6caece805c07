"""Disaggregation: marking requests, so that one engine's prefill serves another's decode."""

import functools
import secrets
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future

import attrs

from ...domain.errors import HexinferError, RequestError
from ...domain.json_fields import Fields
from ...domain.kv_transfer.pairing import prompt_digest, read_id
from ...domain.requests.isolation import owned_transfer_id
from ...ports.connector import KVConnector, KVReceiver, KVSender, TransferName, TransferStats
from ..requests.reader import Request

_POLL_SECONDS = 0.02


class KVTransfer:
    """`engine.kv_transfer`, on an engine with a `kv_role`. Any thread may call any method.

    Only the `owner` that a prompt was exported for can fetch or release it.
    """

    def __init__(self, connector: KVConnector) -> None:
        self._connector = connector

    @property
    def address(self) -> str:
        """Where a prefill engine listens."""
        return self._sender().address

    def export(
        self, requests: Sequence[Request], *, owner: str = ""
    ) -> tuple[list[Request], dict[str, object]]:
        """On a prefill engine: requests that keep their prompts' KV, and the params that name it.

        Run them to their first token, and then give the params to a decode engine's `fetch`.
        """
        sender, request_id = self._sender(), secrets.token_hex(16)
        transfer_id = owned_transfer_id(request_id, owner)
        exporting = [
            attrs.evolve(
                request,
                # Two batches that took turns could each hold the blocks that the other needs.
                group=self if len(requests) > 1 else request.group,
                export=functools.partial(
                    sender.hold,
                    TransferName(transfer_id, prompt),
                    prompt_digest(request.cache_keys),
                    len(request.token_ids),
                ),
            )
            for prompt, request in enumerate(requests)
        ]
        return exporting, {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "remote_engine_id": sender.engine_id,
            "remote_request_id": request_id,
        }

    def fetch(
        self, requests: Sequence[Request], params: Mapping[str, object], *, owner: str = ""
    ) -> list[Request]:
        """On a decode engine: requests that pull their prompts' KV, or compute it if that fails."""
        receiver, (peer, transfer_id) = self._receiver(), _read(params, owner)
        return [
            attrs.evolve(
                request,
                fetch=_Fetch(
                    receiver,
                    peer,
                    TransferName(transfer_id, prompt),
                    prompt_digest(request.cache_keys),
                ),
            )
            for prompt, request in enumerate(requests)
        ]

    def release(self, params: Mapping[str, object], *, owner: str = "") -> None:
        """On either engine: frees KV that nobody will fetch, before its lease ends."""
        peer, transfer_id = _read(params, owner)
        if isinstance(self._connector, KVSender):
            self._connector.release(TransferName(transfer_id, None))
        else:
            self._receiver().decline(peer, TransferName(transfer_id, None))

    def wait_for_peers(self, timeout: float = 60) -> None:
        """On a decode engine: returns once all of `kv_peers` are paired, or raises the reason."""
        deadline = time.monotonic() + timeout
        while unpaired := self._receiver().unpaired():
            for address, reason in unpaired.items():
                if not isinstance(reason, ConnectionError) or time.monotonic() > deadline:
                    raise HexinferError(f"Not paired with {address}. {reason}")
            time.sleep(_POLL_SECONDS)

    def stats(self) -> TransferStats:
        return self._connector.stats()

    def _sender(self) -> KVSender:
        if not isinstance(self._connector, KVSender):
            raise RequestError("This is a decode engine. Ask one with --kv-role prefill.")
        return self._connector

    def _receiver(self) -> KVReceiver:
        if not isinstance(self._connector, KVReceiver):
            raise RequestError("This is a prefill engine. Ask one with --kv-role decode.")
        return self._connector


@attrs.frozen
class _Fetch:
    _receiver: KVReceiver
    _peer: str
    _name: TransferName
    _digest: str

    def start(self, blocks: tuple[int, ...], first: int, end: int) -> Future[None]:
        return self._receiver.pull(self._peer, self._name, self._digest, range(first, end), blocks)

    def decline(self) -> None:
        self._receiver.decline(self._peer, self._name)


def _read(params: Mapping[str, object], owner: str) -> tuple[str, str]:
    """Only these two fields are ever read: an address in a request is never followed."""
    try:
        fields = Fields(params, "kv_transfer_params")
        peer, request_id = read_id(fields, "remote_engine_id"), read_id(fields, "remote_request_id")
    except HexinferError as error:
        raise RequestError(f"{error} Pass on what the prefill server returned.") from None
    return peer, owned_transfer_id(request_id, owner)
