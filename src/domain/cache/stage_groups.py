"""One pipeline stage's part of the cache.

One scheduler hands out every stage's blocks, so each keeps the model's kinds, its number of groups
and its blocks to a state. Only the blocks shrink.
"""

import bisect
from collections.abc import Sequence

import attrs

from ..model.state import StateSpec
from .groups import CacheGroups, LayerKind, SlotLayout, deal_layers, plane_bytes
from .spec import CacheSpec
from .state_slots import largest_piece, pack_slot

_ALIGNMENT = 64


def stage_groups(
    whole: CacheGroups, first: int, specs: Sequence[CacheSpec], states: Sequence[StateSpec]
) -> CacheGroups:
    """`specs` are of the layers from `first` on, which the result numbers from 0."""
    sizes = [
        sum(plane_bytes(p, whole.block_size, interleaved=whole.interleaved) for p in spec.planes)
        for spec in specs
    ]

    def own(kind: LayerKind) -> LayerKind:
        numbers = sorted(layer - first for group in kind.groups for layer in group)
        layers = [layer for layer in numbers if 0 <= layer < len(specs)]
        groups = deal_layers(layers, sizes, len(kind.groups))
        return LayerKind(kind.window, groups, sum(specs[n].bytes_per_token for n in layers))

    kinds = tuple(map(own, whole.kinds))
    block_bytes = max(sum(sizes[n] for n in group) for kind in kinds for group in kind.groups)
    slot = whole.slot and SlotLayout((), whole.slot_blocks, ())
    if states:
        least = max(block_bytes, largest_piece(states))
        choices = range(least, least + 2 * whole.block_bytes, _ALIGNMENT)
        fits = bisect.bisect(
            choices, False, key=lambda size: pack_slot(states, size).blocks <= whole.slot_blocks
        )
        block_bytes = choices[fits]
        slot = attrs.evolve(pack_slot(states, block_bytes), blocks=whole.slot_blocks)
    return attrs.evolve(whole, kinds=kinds, block_bytes=block_bytes, slot=slot)
