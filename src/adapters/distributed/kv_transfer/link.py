"""One rank's end of a pairing: a gloo group of both servers' ranks, prefill's first."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import attrs
import torch
from torch import Tensor

from ....domain.cache.groups import SlotLayout
from ....domain.cache.spec import CacheSpec
from ....domain.json_fields import Fields
from ....domain.kv_transfer.config import GLOO, NIXL
from ....domain.kv_transfer.pairing import Address, read_side
from ....domain.kv_transfer.plan import Piece, Side, TransferPlan
from ....domain.kv_transfer.state import StateRoutes
from .over_gloo import OverGloo
from .over_nixl import OverNixl, Packing
from .staging import Parcel, Planes, Rows, Spot
from .transport import Group, dial

_log = logging.getLogger("hexinfer")
CONTROL_TAG = 0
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
    """It lies in the planes' own memory."""
    connector: str = GLOO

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


class Transport(Protocol):
    def move(self, parcels: Iterable[Parcel]) -> None:
        """Each side is given the same messages in the same order."""

    def close(self) -> None:
        """With the link's group closed too, nothing is written afterwards."""


class Link:
    def __init__(self, rank: Rank, meeting: Meeting) -> None:
        sides = (rank.side, meeting.peer) if rank.sends else (meeting.peer, rank.side)
        self._rank, self._plan = rank, TransferPlan(rank.specs, *sides, windows=rank.windows)
        self._device = next(iter(rank.planes[0].values())).device
        senders, receivers = (side.size for side in sides)
        self.first_peer = senders if rank.sends else 0
        store, host = dial(meeting.store)
        member = rank.number if rank.sends else senders + rank.number
        self.group = Group(store, meeting.name, member, senders + receivers, host)
        self._transport: Transport = OverGloo(self.group, self._device, sends=rank.sends)
        if rank.connector == NIXL:
            try:
                self._try_nixl(range(self.first_peer, self.first_peer + meeting.peer.size), host)
            except BaseException:
                self.group.close()
                raise

    def move(self, tokens: range, blocks: Sequence[int]) -> None:
        """Sends or receives this rank's part. If it raises, the link is closed."""
        try:
            self._transport.move(self._parcels(tokens, blocks))
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        """Only the thread that moves may call it. Any may close `group`."""
        self.group.close()
        self._transport.close()

    def _try_nixl(self, peers: range, host: str) -> None:
        cache = [plane for layer in self._rank.planes for plane in layer.values()]
        packing = Packing(*map(self._plan.lies_by_token, (self._plan.prefill, self._plan.decode)))
        nixl = OverNixl(self.group, peers, cache, host, packing, sends=self._rank.sends)
        if nixl.reaches:
            self._transport = nixl
            return
        nixl.close()
        if not self._rank.number:
            _log.warning("NIXL has no RDMA or shared memory to this peer, so KV goes over gloo.")

    def _parcels(self, tokens: range, blocks: Sequence[int]) -> Iterator[Parcel]:
        sends, number, state = self._rank.sends, self._rank.number, self._rank.state
        groups = max(self._rank.group_of) + 1
        paged = len(blocks) - (state.layout.blocks if state else 0)
        tables = [blocks[group:paged:groups] for group in range(groups)]
        known: dict[_Shape, Rows] = {}
        for message in self._plan.messages(
            tokens, sender=number if sends else None, receiver=None if sends else number
        ):
            spots = [self._spot(piece, tables, known) for piece in message.pieces]
            peer = message.receiver if sends else message.sender
            yield Parcel(spots, message.nbytes, self.first_peer + peer)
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
                spots = [Spot(rows, Rows(runs, self._device))]
                yield Parcel(spots, len(runs.rows) * rows.shape[1], self.first_peer + peer)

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
