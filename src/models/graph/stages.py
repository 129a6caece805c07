"""Deriving pipeline parallelism from the graph: where it can be cut, and what crosses a cut."""

import itertools
from collections.abc import Iterator, Sequence

from .node import Node
from .nodes.attention import CachedLayer, SharedAttention
from .nodes.linear import GatedLinear
from .nodes.recurrent import Recurrent


def find_cuts(body: Sequence[Node], results: Sequence[Node]) -> list[int]:
    """The first node of each section, and then the body's end.

    Between two ops that keep state, the cut is where the least crosses, and as late as it can be.
    That is the start of a decoder layer.
    """
    keepers = [at for at, node in enumerate(body) if isinstance(node, CachedLayer | Recurrent)]
    own = {value for at in keepers for value in (*body[at].inputs, *body[at].writes)}
    live, tied = list(_live(body, results)), _tied(body)

    def can_cut(at: int) -> bool:
        return at not in tied and not any(value.split or value in own for value in live[at])

    cuts = [0]
    for earlier, later in itertools.pairwise(keepers):
        if places := [at for at in range(later, earlier, -1) if can_cut(at)]:
            cuts.append(min(places, key=lambda at: sum(value.width for value in live[at])))
    return [*cuts, len(body)]


def crossing(body: Sequence[Node], results: Sequence[Node], cut: int) -> Sequence[Node]:
    """The values that are made before a cut, and read after it."""
    return list(_live(body, results))[cut]


def _live(body: Sequence[Node], results: Sequence[Node]) -> Iterator[list[Node]]:
    """Before each node, and after the last."""
    last_read = {value: at for at, node in enumerate(body) for value in node.reads}
    last_read |= dict.fromkeys(results, len(body))
    live: list[Node] = []
    for at, node in enumerate(body):
        yield live
        live = [value for value in (*live, *node.writes) if last_read.get(value, at) > at]
    yield live


def _tied(body: Sequence[Node]) -> set[int]:
    """No cut may part a cache from a layer that shares it, or layers that are balanced together."""
    places: dict[Node, int] = {node: at for at, node in enumerate(body)}
    tied: set[int] = set()
    for at, node in enumerate(body):
        if isinstance(node, SharedAttention):
            tied.update(range(places[node.source] + 1, at + 1))
        elif isinstance(node, GatedLinear) and node.down:
            tied.update(range(at + 1, places[node.down] + 1))
    return tied
