"""How a sequence's recurrent state lies in blocks of the pool that the KV cache shares."""

from collections.abc import Callable, Iterator, Sequence

import attrs

from ..model.state import StateSpec
from .groups import HARMLESS_PADDING, CacheGroups, SlotLayout

_FLOAT = 4
_PIECE_ALIGNMENT = 16
# A snapshot is at a block's end, so a next turn computes up to a block again.
_LONGEST_BLOCK = 64


def pack_slot(specs: Sequence[StateSpec], block_bytes: int) -> SlotLayout:
    """Largest pieces first, each into the first block that has room."""
    floats, filled = block_bytes // _FLOAT, [0]
    places: dict[int, tuple[tuple[int, int], ...]] = {}
    entry = last_size = 0
    for op in sorted(range(len(specs)), key=lambda op: -specs[op].piece_size):
        size, found = _padded(specs[op]), []
        entry, last_size = entry if size == last_size else 0, size
        for _ in range(specs[op].pieces):
            while filled[entry] + size > floats:
                entry += 1
                filled += [0] * (entry == len(filled))
            found.append((entry, filled[entry]))
            filled[entry] += size
        places[op] = tuple(found)
    return SlotLayout(tuple(specs), len(filled), tuple(places[op] for op in range(len(specs))))


def with_state(
    specs: Sequence[StateSpec], block_size: int, groups_of: Callable[[int], CacheGroups]
) -> CacheGroups:
    """The shortest block that pads both keys and state harmlessly, or else the least.

    A piece is never cut, so a block that is small beside one takes more tokens, or spare bytes.
    """
    piece = largest_piece(specs)
    state = sum(spec.bytes for spec in specs)

    def choices(size: int) -> Iterator[tuple[float, CacheGroups]]:
        groups = groups_of(size)
        for block_bytes in (groups.block_bytes, -(-groups.block_bytes // piece) * piece):
            if block_bytes >= piece:
                slot = pack_slot(specs, block_bytes)
                padding = max(block_bytes / groups.block_bytes, slot.blocks * block_bytes / state)
                yield padding, attrs.evolve(groups, block_bytes=block_bytes, slot=slot)
        if 2 * size <= _LONGEST_BLOCK:
            yield from choices(2 * size)

    return min(choices(block_size), key=lambda choice: max(choice[0], HARMLESS_PADDING))[1]


def largest_piece(specs: Sequence[StateSpec]) -> int:
    """In bytes."""
    return _FLOAT * max(map(_padded, specs))


def _padded(spec: StateSpec) -> int:
    return -(-spec.piece_size // _PIECE_ALIGNMENT) * _PIECE_ALIGNMENT
