"""The ports between the ranks of one engine."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

from ..domain.errors import HexinferError
from .device import Device

if TYPE_CHECKING:
    from torch import Tensor


class Collective(Protocol):
    """Exchanges of dense tensors on the device. Every rank makes the same calls in one order.

    Like commands, they may return before they finish.
    """

    def all_gather(self, out: Tensor, part: Tensor) -> None:
        """`out` becomes each rank's `part` in turn. Both are flat."""

    def all_reduce(self, values: Tensor) -> None:
        """Sums in place. Every rank gets the same bits."""

    def broadcast(self, values: Tensor) -> None:
        """Overwrites the others' with rank 0's."""


class Ranks(Protocol):
    """One rank's ties to the others. Once any has gone, every call raises `failure`."""

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    @property
    def neighbours(self) -> int:
        """The ranks on this machine, this one included."""

    @property
    def failure(self) -> HexinferError | None:
        """It is set within moments of a rank's end, or 30 s of its freezing, even while idle."""

    @property
    def closed(self) -> bool:
        """Whether rank 0 has closed. Calls then raise too, even those under way."""

    def share(self, data: bytes) -> list[bytes]:
        """Every rank's bytes, at start-up. Raises the error of a rank that could not start."""

    def connect(self, device: Device) -> Collective:
        """To the ranks of this one's stage."""

    def mark_loaded(self) -> None:
        """Until then, another rank may be silent for minutes."""

    def awaiting_device(self) -> AbstractContextManager[None]:
        """Around rank 0's waits. An exchange within a graph has no time limit of its own."""

    def send(self, order: bytes) -> None:
        """From rank 0 to the others of its stage."""

    def receive(self) -> bytes:
        """Sleeps until rank 0 sends, however long that takes."""

    def pass_on(self, message: bytes) -> None:
        """To this rank's like in a pipeline's next stage, or in its first. That need not listen."""

    def take(self) -> bytes:
        """The oldest that was passed on to this rank. It sleeps until there is one."""

    def abort(self, reason: str) -> None:
        """Ends every rank's work, because they are no longer in step."""
