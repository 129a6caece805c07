"""One rank's end of a pairing: a gloo group of both servers' ranks, prefill's first."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ....domain.cache.groups import SlotLayout
from ....domain.cache.spec import CacheSpec
from ....domain.json_fields import Fields
from ....domain.kv_transfer.pairing import Address, read_side
from ....domain.kv_transfer.plan import MESSAGE_BYTES, Piece, Side, TransferPlan
from ....domain.kv_transfer.state import StateRoutes
from .staging import Planes, Rows, Spot, open_staging
from .transport import PATIENCE, Group, dial

CONTROL_TAG = 0
_DATA_TAG = 1
# One message is staged while the others are on the wire.
_BUFFERS = 3
# Each message costs a round trip before it starts, unless it was announced while others ran.
_IN_FLIGHT = 16
# Pieces that are equal in these lie in the same rows: the group, the plane's heads, and their own.
_Shape = tuple[int, int, range, range]


class StatePool(NamedTuple):
    layout: SlotLayout
    pool: Tensor
    """float32 [blocks, floats]."""


@attrs.frozen(kw_only=True, eq=False)
class Rank:
    sends: bool
    number: int
    side: Side
    specs: Sequence[CacheSpec]
    """The whole model's."""
    planes: Planes
    """This rank's, from `as_bytes`."""
    windows: Sequence[int | None] = attrs.field()
    group_of: Sequence[int] = attrs.field()
    """Each layer's block table, among this server's."""
    state: StatePool | None = None

    @windows.default
    def _no_windows(self) -> Sequence[int | None]:
        return [None] * len(self.specs)

    @group_of.default
    def _one_group(self) -> Sequence[int]:
        return [0] * len(self.specs)


@attrs.frozen
class Meeting:
    """Where the ranks of a pairing find one another."""

    store: Address
    name: str
    peer: Side

    def as_json(self) -> dict[str, object]:
        return {"store": str(self.store), "name": self.name, "peer": attrs.asdict(self.peer)}

    @classmethod
    def read(cls, fields: Fields) -> "Meeting":
        store = Address.parse("store", fields.text("store"))
        return cls(store, fields.text("name"), read_side(fields.section("peer")))


class _Flight(NamedTuple):
    wait: Callable[[float], None]
    spots: Sequence[Spot]
    data: Tensor
    buffer: Tensor | None
    """What `data` is part of, unless it is the cache itself."""


class Link:
    def __init__(self, rank: Rank, meeting: Meeting) -> None:
        sides = (rank.side, meeting.peer) if rank.sends else (meeting.peer, rank.side)
        self._rank, self._plan = rank, TransferPlan(rank.specs, *sides, windows=rank.windows)
        self._device = next(iter(rank.planes[0].values())).device
        self._staging = open_staging(self._device)
        self._buffers = [self._staging.buffer(0) for _ in range(_BUFFERS)]
        senders, receivers = (side.size for side in sides)
        self.first_peer = senders if rank.sends else 0
        store, host = dial(meeting.store)
        member = rank.number if rank.sends else senders + rank.number
        self.group = Group(store, meeting.name, member, senders + receivers, host)

    def move(self, tokens: range, blocks: Sequence[int]) -> None:
        """Sends or receives this rank's part. If it raises, the group is closed."""
        flights: deque[_Flight] = deque()
        try:
            for spots, nbytes, peer in self._messages(tokens, blocks):
                in_place = self._staging.in_place(spots)
                while len(flights) == _IN_FLIGHT or (in_place is None and not self._buffers):
                    self._land(flights.popleft())
                flights.append(self._launch(spots, in_place, nbytes, self.first_peer + peer))
            while flights:
                self._land(flights.popleft())
        except BaseException:
            self.group.close()
            raise

    def _messages(
        self, tokens: range, blocks: Sequence[int]
    ) -> Iterator[tuple[list[Spot], int, int]]:
        """Where each lies, its bytes, and the peer's rank."""
        sends, number, state = self._rank.sends, self._rank.number, self._rank.state
        groups = max(self._rank.group_of) + 1
        paged = len(blocks) - (state.layout.blocks if state else 0)
        tables = [blocks[group:paged:groups] for group in range(groups)]
        known: dict[_Shape, Rows] = {}
        for message in self._plan.messages(
            tokens, sender=number if sends else None, receiver=None if sends else number
        ):
            spots = [self._spot(piece, tables, known) for piece in message.pieces]
            yield spots, message.nbytes, message.receiver if sends else message.sender
        if state:
            routes = StateRoutes(
                layout=state.layout,
                floats=state.pool.shape[1],
                rank=number,
                ranks=self._rank.side.size,
                peers=(self._plan.decode if sends else self._plan.prefill).size,
            )
            for peer, runs in routes.messages(blocks[paged:]):
                rows = state.pool.view(-1, runs.cells).view(torch.uint8)
                yield [Spot(rows, Rows(runs, self._device))], len(runs.rows) * rows.shape[1], peer

    def _launch(
        self, spots: Sequence[Spot], data: Tensor | None, nbytes: int, other: int
    ) -> _Flight:
        buffer = None
        if data is None:
            if len(buffer := self._buffers.pop()) < nbytes:
                buffer = self._staging.buffer(max(nbytes, MESSAGE_BYTES))
            data = buffer[:nbytes]
            if self._rank.sends:
                self._staging.gather(spots, data)
        wait = self.group.start(data, other, _DATA_TAG, send=self._rank.sends)
        return _Flight(wait, spots, data, buffer)

    def _land(self, flight: _Flight) -> None:
        flight.wait(PATIENCE)
        if flight.buffer is not None:
            if not self._rank.sends:
                self._staging.scatter(flight.spots, flight.data)
            self._buffers.append(flight.buffer)

    def _spot(
        self, piece: Piece, tables: Sequence[Sequence[int]], known: dict[_Shape, Rows]
    ) -> Spot:
        rank, group = self._rank, self._rank.group_of[piece.layer]
        shape = (group, piece.plane.heads, piece.heads, piece.tokens)
        if shape not in known:
            runs = self._plan.runs(rank.side, rank.number, piece, tables[group])
            known[shape] = Rows(runs, self._device)
        plane, rows = rank.planes[piece.layer][piece.plane.name], known[shape]
        return Spot(plane.view(*plane.shape[:-1], -1, rows.cells * piece.cell_bytes), rows)
