"""Pipeline parallelism: which layers each stage holds.

The stages form a ring. The first has the embedding table and the output head, so tied weights are
held once, and the logits are made where the sampler is.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import attrs

from ..decision import Decision
from ..errors import HexinferError
from ..model.spec import Boundary, ModelSpec
from ..platform.declaration import DeviceFacts, Platform
from .budget import default_utilization
from .options import EngineOptions
from .sharding import share_of_host

_T = TypeVar("_T")
# To even out the work, a stage's weights may pass their even share, while its cache has room.
_MOST_OVER_EVEN = 1.2
_ROOMY_FILL = 0.5


class StageBytes(NamedTuple):
    held: int
    read: int
    """By each step. Tables and image encoders take memory, and next to no time."""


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
        device = share_of_host(device, neighbours * options.data_parallel_size)
    share = options.gpu_memory_utilization or default_utilization(host_memory=platform.host_memory)
    return max(1, int(device.total_memory * share))


def choose_stage(
    model: ModelSpec,
    by_rank: Sequence[int],
    size: int,
    number: int,
    weigh: Callable[[Stage], StageBytes],
) -> Decision[Stage]:
    """Gives the stages work in proportion to their memory, as far as their weights leave room.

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
    each = [
        weigh(Stage(number=min(at, 1), count=count, start=start, end=end))
        for at, (start, end) in enumerate(itertools.pairwise(cuts))
    ]
    held, read = ([0, *itertools.accumulate(sizes)] for sizes in zip(*each, strict=True))

    def fill(stage: int, first: int, end: int) -> float:
        return (held[end] - held[first]) / memories[stage]

    least, _ = _deal(count, sections, fill)
    allowed = max(least, min(_ROOMY_FILL, _MOST_OVER_EVEN * held[-1] / sum(memories)))

    def work(stage: int, first: int, end: int) -> float:
        fits = fill(stage, first, end) <= allowed
        return (read[end] - read[first]) / memories[stage] if fits else math.inf

    edges = (0, *_deal(count, sections, work)[1])
    *others, last = (str(end - first) for first, end in itertools.pairwise(edges))
    return Decision(
        Stage(number=number, count=count, start=cuts[edges[number]], end=cuts[edges[number + 1]]),
        f"the stages have {', '.join(others)} and {last} layers, and the first has the "
        "embeddings and the head",
    )


def _deal(
    count: int, sections: int, cost: Callable[[int, int, int], float]
) -> tuple[float, tuple[int, ...]]:
    """The least that the greatest `cost(stage, first, end)` can be, and where the stages end."""

    @functools.cache
    def onward(stage: int, first: int) -> tuple[float, tuple[int, ...]]:
        left = count - 1 - stage
        choices = []
        for end in range(first + 1, sections - left + 1) if left else (sections,):
            greatest, ends = onward(stage + 1, end) if left else (0, ())
            choices.append((max(greatest, cost(stage, first, end)), (end, *ends)))
        return min(choices)

    return onward(0, 0)
