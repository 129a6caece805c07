"""How recurrent state follows a prompt's KV: op by op, each piece to the rank that takes it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import attrs

from ..cache.groups import SlotLayout
from ..model.state import StateSpec
from .plan import MESSAGE_BYTES, Runs

_FLOAT = 4


class StateMessage(NamedTuple):
    peer: int
    runs: Runs
    """Where it lies in the pool. A cell is a float."""


def can_reshard(specs: Sequence[StateSpec], ranks: int) -> bool:
    """Whether one rank's pieces are pieces of the unsplit model, and so suit any other size."""
    return ranks == 1 or all(map(_whole_sections, specs))


@attrs.frozen(kw_only=True)
class StateRoutes:
    """One rank's part. Both sides go by op and then by peer, so that none waits in a circle."""

    layout: SlotLayout
    floats: int
    """In a block."""
    rank: int
    ranks: int
    peers: int

    def messages(self, blocks: Sequence[int]) -> Iterator[StateMessage]:
        """Each is whole pieces of one op, in order and unpadded."""
        for spec, places in zip(self.layout.specs, self.layout.places, strict=True):
            size = spec.piece_size
            cells = math.gcd(size, self.floats, *(offset for _, offset in places))
            starts = [(blocks[entry] * self.floats + offset) // cells for entry, offset in places]
            step = max(1, MESSAGE_BYTES // (size * _FLOAT))
            holders = list(self._holders(spec))
            for peer in sorted(set(holders)):
                theirs = [at for at, holder in zip(starts, holders, strict=True) if holder == peer]
                for first in range(0, len(theirs), step):
                    runs = (range(at, at + size // cells) for at in theirs[first : first + step])
                    yield StateMessage(peer, Runs(cells, list(itertools.chain(*runs))))

    def _holders(self, spec: StateSpec) -> Iterator[int]:
        """For each of this rank's pieces, the peer's rank that has it."""
        for count in _whole_sections(spec) or [spec.pieces]:
            for piece in range(self.rank * count, (self.rank + 1) * count):
                yield piece * self.peers // (count * self.ranks)


def _whole_sections(spec: StateSpec) -> list[int]:
    """The pieces in each section, or nothing if a piece straddles two."""
    parts = [divmod(width * spec.pieces, sum(spec.sections)) for width in spec.sections]
    return [] if any(rest for _, rest in parts) else [count for count, _ in parts]
