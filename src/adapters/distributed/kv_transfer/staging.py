"""Between a rank's cache and the contiguous memory that a message is sent from."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ....domain.dtypes import Layout
from ....domain.kv_transfer.plan import MESSAGE_BYTES, Runs

Planes = Sequence[Mapping[str, Tensor]]


class Rows:
    """`Runs`, ready to index with. One serves every plane of its shape."""

    def __init__(self, runs: Runs, device: torch.device) -> None:
        self.cells, self.count = runs.cells, len(runs.rows)
        rows = np.array(runs.rows, dtype=np.int64)
        self.first = runs.rows[0] if (np.diff(rows) == 1).all() else None
        """Set if they follow one another."""
        self.on_host = torch.from_numpy(rows)
        self.on_device: Tensor | None = self.on_host if device.type == "cpu" else None


class Spot(NamedTuple):
    """Where a piece lies."""

    plane: Tensor
    """uint8, [rows, bytes in a row]; or [blocks, rows, bytes] if others lie between its blocks."""
    rows: Rows

    @property
    def dense(self) -> bool:
        return self.plane.dim() == 2

    def by_block(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return rows // self.plane.shape[1], rows % self.plane.shape[1]


class Parcel(NamedTuple):
    """A message, as one of its two ranks sees it."""

    spots: Sequence[Spot]
    nbytes: int
    peer: int
    """The other one, in the link's group."""


class Staging(Protocol):
    """One thread's. Each call has finished when it returns."""

    def buffer(self, nbytes: int) -> Tensor:
        """In the host's memory."""

    def buffer_by_cache(self, nbytes: int) -> Tensor: ...

    def in_place(self, spots: Sequence[Spot]) -> Tensor | None:
        """The cache's own memory, if the network can use it as it lies."""

    def gather(self, spots: Sequence[Spot], message: Tensor) -> None: ...

    def scatter(self, spots: Sequence[Spot], message: Tensor) -> None: ...


def as_bytes(planes: Planes, layout: Layout) -> Planes:
    """Each plane's memory: flat, or block by block where it is interleaved with others."""

    def flat(plane: Tensor) -> Tensor:
        stored = plane.transpose(1, 2) if layout is Layout.HND else plane
        shape = (-1,) if stored.is_contiguous() else (len(stored), -1)
        return stored.view(shape).view(torch.uint8)

    return [{name: flat(plane) for name, plane in layer.items()} for layer in planes]


def open_staging(device: torch.device) -> Staging:
    return HostStaging() if device.type == "cpu" else DeviceStaging(device)


class HostStaging:
    """Copies with numpy: torch would start a second team of threads beside the kernels'."""

    def buffer(self, nbytes: int) -> Tensor:
        return torch.empty(nbytes, dtype=torch.uint8)

    buffer_by_cache = buffer

    def in_place(self, spots: Sequence[Spot]) -> Tensor | None:
        plane, rows = spots[0]
        if len(spots) > 1 or rows.first is None or not spots[0].dense:
            return None
        return plane[rows.first : rows.first + rows.count].view(-1)

    def gather(self, spots: Sequence[Spot], message: Tensor) -> None:
        for spot, part in _parts(spots, message):
            plane, rows = spot.plane.numpy(), spot.rows.on_host.numpy()
            if spot.dense:
                plane.take(rows, 0, part.numpy(), mode="clip")  # its default mode copies twice
            else:
                part.numpy()[:] = plane[np.divmod(rows, plane.shape[1])]

    def scatter(self, spots: Sequence[Spot], message: Tensor) -> None:
        for spot, part in _parts(spots, message):
            plane, rows = spot.plane.numpy(), spot.rows.on_host.numpy()
            plane[rows if spot.dense else np.divmod(rows, plane.shape[1])] = part.numpy()


class DeviceStaging:
    """To pinned or device memory, on a stream of its own, so that no step waits for it.

    The engine lends only blocks that no queued step writes, and captures graphs only at start-up.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._module = device, torch.get_device_module(device)
        self._stream = self._module.Stream(device) if device.type != "cpu" else None
        self._packed = torch.empty(0, dtype=torch.uint8, device=device)

    def buffer(self, nbytes: int) -> Tensor:
        with self._module.stream(self._stream):
            return torch.empty(nbytes, dtype=torch.uint8, pin_memory=self._stream is not None)

    def buffer_by_cache(self, nbytes: int) -> Tensor:
        with self._module.stream(self._stream):  # else a queued step might still be using it
            return self._packed.new_empty(nbytes)

    def in_place(self, spots: Sequence[Spot]) -> Tensor | None:
        return None

    def gather(self, spots: Sequence[Spot], message: Tensor) -> None:
        with self._module.stream(self._stream):
            packed = self._room(len(message))
            for spot, part in _parts(spots, packed):
                if spot.dense:
                    torch.index_select(spot.plane, 0, self._index(spot.rows), out=part)
                else:
                    part.copy_(spot.plane[spot.by_block(self._index(spot.rows))])
            message.copy_(packed, non_blocking=True)
            self._wait()

    def scatter(self, spots: Sequence[Spot], message: Tensor) -> None:
        with self._module.stream(self._stream):
            packed = self._room(len(message)).copy_(message, non_blocking=True)
            try:
                for spot, part in _parts(spots, packed):
                    if spot.dense:
                        spot.plane.index_copy_(0, self._index(spot.rows), part)
                    else:
                        spot.plane[spot.by_block(self._index(spot.rows))] = part
            finally:
                self._wait()

    def _wait(self) -> None:
        if self._stream is not None:
            self._stream.synchronize()

    def _room(self, nbytes: int) -> Tensor:
        if len(self._packed) < nbytes:
            self._packed = self._packed.new_empty(max(nbytes, MESSAGE_BYTES))
        return self._packed[:nbytes]

    def _index(self, rows: Rows) -> Tensor:
        if rows.on_device is None:
            rows.on_device = rows.on_host.to(self._device)
        return rows.on_device


def _parts(spots: Sequence[Spot], message: Tensor) -> Iterator[tuple[Spot, Tensor]]:
    start = 0
    for spot in spots:
        end = start + spot.rows.count * spot.plane.shape[-1]
        yield spot, message[start:end].view(spot.rows.count, -1)
        start = end
