"""The sequences that wait for a place in the batch."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Iterator, Set
from typing import Generic, TypeVar

import attrs

from .sequence import TokenSequence

S = TypeVar("S", bound=TokenSequence)


@attrs.define(eq=False)
class _Run(Generic[S]):
    """Neighbours in the queue that belong to one request."""

    group: object
    members: OrderedDict[S, None] = attrs.Factory(OrderedDict)


class WaitingQueue(Generic[S]):
    """In order of arrival. Passing over a request takes one step, however many sequences it has."""

    def __init__(self) -> None:
        self._runs: OrderedDict[_Run[S], None] = OrderedDict()
        self._run_of: dict[S, _Run[S]] = {}
        self._loras = Counter[Hashable]()

    def __len__(self) -> int:
        return len(self._run_of)

    def __iter__(self) -> Iterator[S]:
        return (sequence for run in self._runs for sequence in run.members)

    @property
    def loras(self) -> Set[Hashable]:
        """The sequences' adapters. None is the base."""
        return self._loras.keys()

    def append(self, sequence: S) -> None:
        last = next(reversed(self._runs), None)
        self._join(sequence, last if last and last.group is sequence.group else None)

    def prepend(self, sequence: S) -> None:
        self._runs.move_to_end(self._join(sequence, None), last=False)

    def discard(self, sequence: S) -> None:
        if run := self._run_of.pop(sequence, None):
            del run.members[sequence]
            self._loras[sequence.lora] -= 1
            if not self._loras[sequence.lora]:
                del self._loras[sequence.lora]
            if not run.members:
                del self._runs[run]

    def clear(self) -> None:
        self._runs.clear()
        self._run_of.clear()
        self._loras.clear()

    def first(
        self, skipped: Container[S], *skipped_groups: object, loras: Set[Hashable] | None = None
    ) -> S | None:
        """Of those that are not paused, and that have one of `loras`, if any are given."""
        if loras and self.loras.isdisjoint(loras):
            return None
        for run in self._runs:
            if run.group not in skipped_groups:
                for sequence in run.members:
                    if loras and sequence.lora not in loras:
                        continue
                    if not sequence.paused and sequence not in skipped:
                        return sequence
        return None

    def _join(self, sequence: S, run: _Run[S] | None) -> _Run[S]:
        run = self._run_of[sequence] = run or _Run(sequence.group)
        run.members[sequence] = self._runs[run] = None
        self._loras[sequence.lora] += 1
        return run
