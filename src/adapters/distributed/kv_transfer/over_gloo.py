"""Moving KV as gloo messages, which go through the host's memory."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....domain.kv_transfer.plan import MESSAGE_BYTES
from .staging import Parcel, Spot, open_staging
from .transport import PATIENCE, Group

_DATA_TAG = 1
# One message is staged while the others are on the wire.
_BUFFERS = 3
# Each message costs a round trip before it starts, unless it was announced while others ran.
_IN_FLIGHT = 16


class _Flight(NamedTuple):
    wait: Callable[[float], None]
    spots: Sequence[Spot]
    data: Tensor
    buffer: Tensor | None
    """What `data` is part of, unless it is the cache itself."""


class OverGloo:
    def __init__(self, group: Group, device: torch.device, *, sends: bool) -> None:
        self._group, self._sends = group, sends
        self._staging = open_staging(device)
        # gloo may write to them until the group is closed.
        self._flights: deque[_Flight] = deque()
        self._buffers = [self._staging.buffer(0) for _ in range(_BUFFERS)]

    def move(self, parcels: Iterable[Parcel]) -> None:
        flights = self._flights
        for spots, nbytes, peer in parcels:
            in_place = self._staging.in_place(spots)
            while len(flights) == _IN_FLIGHT or (in_place is None and not self._buffers):
                self._land(flights.popleft())
            flights.append(self._launch(spots, in_place, nbytes, peer))
        while flights:
            self._land(flights.popleft())

    def close(self) -> None:
        self._flights.clear()

    def _launch(
        self, spots: Sequence[Spot], data: Tensor | None, nbytes: int, other: int
    ) -> _Flight:
        buffer = None
        if data is None:
            if len(buffer := self._buffers.pop()) < nbytes:
                buffer = self._staging.buffer(max(nbytes, MESSAGE_BYTES))
            data = buffer[:nbytes]
            if self._sends:
                self._staging.gather(spots, data)
        wait = self._group.start(data, other, _DATA_TAG, send=self._sends)
        return _Flight(wait, spots, data, buffer)

    def _land(self, flight: _Flight) -> None:
        flight.wait(PATIENCE)
        if flight.buffer is not None:
            if not self._sends:
                self._staging.scatter(flight.spots, flight.data)
            self._buffers.append(flight.buffer)
