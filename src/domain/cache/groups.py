"""How layers that keep different things share one pool of equal blocks.

The layers of a group have one block table, and lie side by side in each of its blocks. Groups are
cut to nearly one size, so that any free block serves any of them.
"""

import bisect
import functools
from collections.abc import Iterator, Sequence

import attrs

from ..model.state import StateSpec
from .resume import transfer_margin
from .spec import CachePlane, CacheSpec

_PLANE_ALIGNMENT = 64
# Every group costs a block table, so a little padding is taken for fewer of them.
HARMLESS_PADDING = 1.05


@attrs.frozen
class LayerKind:
    """The layers that keep a window of one length, or with None the whole history."""

    window: int | None
    groups: tuple[tuple[int, ...], ...]
    bytes_per_token: int

    @property
    def layers(self) -> int:
        return sum(map(len, self.groups))


@attrs.frozen
class SlotLayout:
    """The blocks that hold one state of every recurrent op."""

    specs: tuple[StateSpec, ...]
    blocks: int
    places: tuple[tuple[tuple[int, int], ...], ...] = attrs.field(repr=False)
    """By op and piece: which of the blocks, and the offset there in floats."""


@attrs.frozen(kw_only=True, slots=False)
class CacheGroups:
    kinds: tuple[LayerKind, ...]
    block_size: int
    block_bytes: int
    interleaved: bool
    """A block is one run of bytes, since groups differ in their planes or it may hold state."""
    step: int
    """The tokens that a sequence always has room to compute. Free blocks let it take more."""
    slot: SlotLayout | None = None
    least_slots: int = 1
    """Those that a sequence cannot do without."""

    @property
    def has_windows(self) -> bool:
        return any(kind.window for kind in self.kinds)

    @property
    def bundled(self) -> bool:
        """Whether a sequence has more than one plain list of blocks."""
        return self.has_windows or self.slot is not None

    @property
    def slot_blocks(self) -> int:
        return self.slot.blocks if self.slot else 0

    @functools.cached_property
    def groups(self) -> tuple[tuple[int, ...], ...]:
        return tuple(group for kind in self.kinds for group in kind.groups)

    @functools.cached_property
    def group_of(self) -> tuple[int, ...]:
        """By layer."""
        numbers = {layer: at for at, group in enumerate(self.groups) for layer in group}
        return tuple(numbers[layer] for layer in range(len(numbers)))

    def entries(self, kind: LayerKind, tokens: int) -> int:
        """How many entries of each of a kind's tables a sequence of this length needs at once."""
        whole = -(-tokens // self.block_size)
        if kind.window is None:
            return whole
        held = kind.window + transfer_margin(kind.window) + self.step
        # A window is held from a block's start, for a position that is at a block's start.
        return min(whole, -(-held // self.block_size) + 2)

    def blocks_for(self, tokens: int) -> int:
        """The blocks in which a sequence can grow to this length."""
        paged = sum(len(kind.groups) * self.entries(kind, tokens) for kind in self.kinds)
        return paged + self.least_slots * self.slot_blocks

    def tokens_in(self, blocks: int, context: int) -> int:
        """Of as many whole contexts as fit, and of one shorter sequence."""
        size = self.block_size
        contexts, rest = divmod(blocks, self.blocks_for(context))
        shorter = bisect.bisect(range(size, context, size), rest, key=self.blocks_for)
        return (contexts * -(-context // size) + shorter) * size


def group_layers(
    specs: Sequence[CacheSpec],
    windows: Sequence[int | None],
    *,
    block_size: int,
    context: int,
    step: int,
    interleaved: bool = False,
) -> CacheGroups:
    """The fewest groups whose padding is harmless, or else those with the least."""
    members: dict[int | None, list[int]] = {}
    for layer, window in enumerate(windows):
        members.setdefault(window if window and window < context else None, []).append(layer)
    interleaved |= len(members) > 1 and len(set(specs)) > 1
    sizes = [
        sum(plane_bytes(plane, block_size, interleaved=interleaved) for plane in spec.planes)
        for spec in specs
    ]

    def weight(groups: Sequence[Sequence[int]]) -> int:
        return max(sum(sizes[layer] for layer in group) for group in groups)

    cuts = {
        window: [(weight(groups), groups) for groups in _cuts(layers, sizes, len(members) > 1)]
        for window, layers in sorted(members.items(), key=lambda pair: pair[0] or 0)
    }

    def within(block_bytes: int) -> CacheGroups:
        kinds = tuple(
            LayerKind(
                window,
                next(groups for heaviest, groups in options if heaviest <= block_bytes),
                sum(specs[layer].bytes_per_token for layer in members[window]),
            )
            for window, options in cuts.items()
        )
        return CacheGroups(
            kinds=kinds,
            block_size=block_size,
            block_bytes=block_bytes,
            interleaved=interleaved,
            step=step,
        )

    def cost(cache: CacheGroups) -> tuple[float, int, int]:
        padding = max(_padding(cache, tokens) for tokens in (1, context))
        return max(padding, HARMLESS_PADDING), len(cache.groups), cache.block_bytes

    choices = {heaviest for options in cuts.values() for heaviest, _ in options}
    return min((within(each) for each in choices if each >= max(sizes)), key=cost)


def plane_bytes(plane: CachePlane, block_size: int, *, interleaved: bool) -> int:
    """What it takes of a block. Interleaved planes are padded, so that each starts aligned."""
    alignment = _PLANE_ALIGNMENT if interleaved else 1
    return -(-block_size * plane.bytes_per_token // alignment) * alignment


def deal_layers(
    layers: Sequence[int], sizes: Sequence[int], count: int
) -> tuple[tuple[int, ...], ...]:
    """Into so many groups. Each layer, largest first, joins the lightest."""
    groups: list[list[int]] = [[] for _ in range(count)]
    weights = [0] * count
    for layer in sorted(layers, key=sizes.__getitem__, reverse=True):
        lightest = weights.index(min(weights))
        groups[lightest].append(layer)
        weights[lightest] += sizes[layer]
    return tuple(tuple(sorted(group)) for group in groups)


def _cuts(
    layers: Sequence[int], sizes: Sequence[int], several: bool
) -> Iterator[tuple[tuple[int, ...], ...]]:
    """Into one group, then two, and so on."""
    counts = range(1, len(layers) + 1 if several else 2)
    return (deal_layers(layers, sizes, count) for count in counts)


def _padding(cache: CacheGroups, tokens: int) -> float:
    """A sequence's blocks, as a multiple of what its layers store in them."""
    stored = sum(kind.bytes_per_token * cache.entries(kind, tokens) for kind in cache.kinds)
    return cache.blocks_for(tokens) * cache.block_bytes / (stored * cache.block_size)
