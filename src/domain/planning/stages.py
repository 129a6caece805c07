"""Pipeline parallelism: which layers each stage holds.

The stages form a ring. The first has the embedding table and the output head, so tied weights are
held once, and the logits are made where the sampler is.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import attrs

from ..decision import Decision
from ..errors import HexinferError
from ..model.spec import Boundary, ModelSpec
from ..platform.declaration import DeviceFacts, Platform
from .budget import default_utilization
from .options import EngineOptions
from .sharding import share_of_host

_T = TypeVar("_T")


@attrs.frozen(kw_only=True)
class Stage:
    number: int = 0
    count: int = 1
    start: Boundary = attrs.Factory(Boundary)
    end: Boundary | None = None
    """None if it is the only stage."""

    def own(self, field: str, items: Sequence[_T]) -> tuple[_T, ...]:
        """Of items that are numbered as that field of the model is."""
        end = getattr(self.end, field) if self.end else None
        return tuple(items[getattr(self.start, field) : end])

    def part_of(self, model: ModelSpec) -> ModelSpec:
        if self.end is None:
            return model
        nodes = self.end.nodes - self.start.nodes
        return attrs.evolve(
            model,
            attention=self.own("attention", model.attention),
            states=self.own("states", model.states),
            linears=self.own("linears", model.linears),
            adaptable=self.own("adaptable", model.adaptable),
            tables=self.own("tables", model.tables),
            head=attrs.evolve(model.head, outputs=0) if self.number else model.head,
            norm_parameters=model.norm_parameters * nodes // model.cuts[-1].nodes,
        )


def memory_to_deal(
    platform: Platform, device: DeviceFacts, options: EngineOptions, neighbours: int
) -> int:
    """What a rank counts for when a pipeline's layers are dealt out."""
    if platform.host_memory:
        device = share_of_host(device, neighbours)
    share = options.gpu_memory_utilization or default_utilization(host_memory=platform.host_memory)
    return max(1, int(device.total_memory * share))


def choose_stage(
    model: ModelSpec, by_rank: Sequence[int], size: int, number: int, weigh: Callable[[Stage], int]
) -> Decision[Stage]:
    """Deals the layers out so that the fullest stage's weights fill the least of its memory.

    `by_rank` has each rank's memory, and a stage has `size` ranks.
    """
    memories = [min(by_rank[at : at + size]) for at in range(0, len(by_rank), size)]
    count, cuts = len(memories), model.cuts
    if count == 1:
        return Decision(Stage(), "one stage")
    sections = len(cuts) - 1
    if sections < count:
        raise HexinferError(
            f"{model.architecture} can be cut into {max(1, sections)} stages at most. "
            f"Run with --pipeline-parallel-size {max(1, sections)}."
        )
    each = (
        weigh(Stage(number=min(at, 1), count=count, start=start, end=end))
        for at, (start, end) in enumerate(itertools.pairwise(cuts))
    )
    before = [0, *itertools.accumulate(each)]

    @functools.cache
    def deal(stage: int, first: int) -> tuple[float, tuple[int, ...]]:
        """The fullest share from this stage on, and where each of them ends."""
        left = count - 1 - stage
        choices = []
        for end in range(first + 1, sections - left + 1) if left else (sections,):
            fullest, ends = deal(stage + 1, end) if left else (0, ())
            share = (before[end] - before[first]) / memories[stage]
            choices.append((max(fullest, share), (end, *ends)))
        return min(choices)

    edges = (0, *deal(0, 0)[1])
    *others, last = (str(end - first) for first, end in itertools.pairwise(edges))
    return Decision(
        Stage(number=number, count=count, start=cuts[edges[number]], end=cuts[edges[number + 1]]),
        f"the stages have {', '.join(others)} and {last} layers, and the first has the "
        "embeddings and the head",
    )
