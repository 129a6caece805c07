"""The KV connector port: a prefill engine holds a prompt's blocks, and a decode one pulls them.

`blocks` has, for each block of the prompt, its number in each group of `Plan.cache_groups`.
Those of a slot follow, if the model has state: the state at `state_transfer_end`.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol, runtime_checkable

import attrs


class TransferName(NamedTuple):
    transfer_id: str
    prompt: int | None
    """Which of a request's prompts. In a release, None means all."""


@attrs.define(kw_only=True)
class TransferStats:
    """`peers` and `held` are as of now; the others count from the start."""

    peers: int = 0
    held: int = 0
    transfers: int = 0
    tokens: int = 0
    bytes: int = 0
    seconds: float = 0.0
    failures: int = 0
    expired: int = 0


class KVConnector(Protocol):
    """What every rank opens. Any thread may call any method, and only `close` waits."""

    def stats(self) -> TransferStats: ...

    def close(self) -> None: ...


@runtime_checkable
class KVSender(KVConnector, Protocol):
    """Rank 0 of a prefill engine."""

    @property
    def engine_id(self) -> str: ...

    @property
    def address(self) -> str:
        """What decode engines list in `kv_peers`."""

    def hold(
        self,
        name: TransferName,
        digest: str,
        tokens: int,
        blocks: Sequence[int],
        release: Callable[[], None],
    ) -> None:
        """Offers a computed prompt. `release` is called once it is sent, unwanted or expired."""

    def release(self, name: TransferName) -> None:
        """It may come before `hold`."""


@runtime_checkable
class KVReceiver(KVConnector, Protocol):
    """Rank 0 of a decode engine. It knows its peers by their `engine_id`."""

    def pull(
        self, peer: str, name: TransferName, digest: str, tokens: range, blocks: Sequence[int]
    ) -> Future[None]:
        """Fills those positions, or in a layer with a window those from `transfer_start` on.

        The future always ends, and only once no rank is writing.
        """

    def decline(self, peer: str, name: TransferName) -> None: ...

    def unpaired(self) -> Mapping[str, Exception]:
        """Why each such address is so: a `ConnectionError` if waiting may mend it."""
