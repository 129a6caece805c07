"""One rank's end of a pairing: a gloo group of both servers' ranks, prefill's first."""

from collections import deque
from collections.abc import Callable, Sequence

import attrs
from torch import Tensor

from ...domain.cache import CacheSpec
from ...domain.json_fields import Fields
from ...domain.pairing import Address, read_side
from ...domain.transfer import MESSAGE_BYTES, Piece, Side, TransferPlan
from .staging import Planes, Rows, Spot, open_staging
from .transport import PATIENCE, Group, dial

CONTROL_TAG = 0
_DATA_TAG = 1
# One message is staged while the others are on the wire.
_IN_FLIGHT = 3


@attrs.frozen(kw_only=True, eq=False)
class Rank:
    sends: bool
    number: int
    side: Side
    specs: Sequence[CacheSpec]
    """The whole model's."""
    planes: Planes
    """This rank's, from `as_bytes`."""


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


class Link:
    def __init__(self, rank: Rank, meeting: Meeting) -> None:
        sides = (rank.side, meeting.peer) if rank.sends else (meeting.peer, rank.side)
        self._rank, self._plan = rank, TransferPlan(rank.specs, *sides)
        self._device = next(iter(rank.planes[0].values())).device
        self._staging = open_staging(self._device)
        self._buffers: dict[int, Tensor] = {}
        senders, receivers = (side.size for side in sides)
        self.first_peer = senders if rank.sends else 0
        store, host = dial(meeting.store)
        member = rank.number if rank.sends else senders + rank.number
        self.group = Group(store, meeting.name, member, senders + receivers, host)

    def move(self, tokens: range, blocks: Sequence[int]) -> None:
        """Sends or receives this rank's part. If it raises, the group is closed."""
        sends, number = self._rank.sends, self._rank.number
        known: dict[tuple[int, range, range], Rows] = {}
        pending: deque[Callable[[], None]] = deque()
        try:
            messages = self._plan.messages(
                tokens, sender=number if sends else None, receiver=None if sends else number
            )
            for turn, message in enumerate(messages):
                if len(pending) == _IN_FLIGHT:
                    pending.popleft()()
                spots = [self._spot(piece, blocks, known) for piece in message.pieces]
                other = self.first_peer + (message.receiver if sends else message.sender)
                pending.append(self._start(spots, message.nbytes, other, turn % _IN_FLIGHT))
            while pending:
                pending.popleft()()
        except BaseException:
            self.group.close()
            raise

    def _start(
        self, spots: Sequence[Spot], nbytes: int, other: int, slot: int
    ) -> Callable[[], None]:
        staging, sends = self._staging, self._rank.sends
        in_place = staging.in_place(spots)
        data = self._buffer(slot, nbytes) if in_place is None else in_place
        if sends and in_place is None:
            staging.gather(spots, data)
        wait = self.group.start(data, other, _DATA_TAG, send=sends)

        def finish() -> None:
            wait(PATIENCE)
            if not sends and in_place is None:
                staging.scatter(spots, data)

        return finish

    def _spot(
        self, piece: Piece, blocks: Sequence[int], known: dict[tuple[int, range, range], Rows]
    ) -> Spot:
        rank, shape = self._rank, (piece.plane.heads, piece.heads, piece.tokens)
        if shape not in known:
            runs = self._plan.runs(rank.side, rank.number, piece, blocks)
            known[shape] = Rows(runs, self._device)
        plane, rows = rank.planes[piece.layer][piece.plane.name], known[shape]
        return Spot(plane.view(-1, rows.cells * piece.cell_bytes), rows)

    def _buffer(self, slot: int, nbytes: int) -> Tensor:
        if slot not in self._buffers or len(self._buffers[slot]) < nbytes:
            self._buffers[slot] = self._staging.buffer(max(nbytes, MESSAGE_BYTES))
        return self._buffers[slot][:nbytes]
