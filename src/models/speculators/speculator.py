"""A draft model or head, traced and ready to plan."""

import attrs

from ...domain.planning.draft import DraftSpec
from ..graph.graph import Graph
from ..graph.speculator import HiddenState


@attrs.frozen(kw_only=True, eq=False)
class Speculator:
    spec: DraftSpec
    graph: Graph
    reads: tuple[HiddenState, ...] = ()
    """The target's, if it is a head."""
    passes_on: HiddenState | None = None
    """Its own, from one draft token to the next."""
