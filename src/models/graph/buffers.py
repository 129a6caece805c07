"""Giving each value a buffer. Values whose lifetimes do not overlap share one."""

from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ...domain.model.spec import Split
from .node import Node


@attrs.frozen(eq=False)
class Buffer:
    """[tokens, the parts' widths], of which a rank holds its share of each part."""

    parts: tuple[tuple[int, Split | None], ...]


class Place(NamedTuple):
    buffer: Buffer
    part: int


def assign_buffers(
    nodes: Sequence[Node], results: Sequence[Node]
) -> tuple[list[Buffer], dict[Node, Place]]:
    """`results` are read after the last node."""
    last_read = {value: time for time, node in enumerate(nodes) for value in node.reads}
    last_read |= dict.fromkeys(results, len(nodes))
    busy_until: dict[Buffer, int] = {}
    places: dict[Node, Place] = {}
    for time, node in enumerate(nodes):
        if dying := next((each for each in node.may_overwrite if last_read[each] == time), None):
            places[node] = places[dying]
        else:
            parts = tuple((value.width, value.split) for value in node.writes)
            parts += ((node.spare, None),) if node.spare else ()
            free = (each for each, end in busy_until.items() if each.parts == parts and end < time)
            buffer = next(free, None) or Buffer(parts)
            places |= {value: Place(buffer, part) for part, value in enumerate(node.writes)}
        buffer = places[node].buffer
        busy_until[buffer] = max(
            busy_until.get(buffer, 0), *map(last_read.__getitem__, node.writes)
        )
    return list(busy_until), places
