"""Which waiting sequences may start, when there are more LoRA adapters than slots."""

import itertools
from collections.abc import Collection, Hashable
from typing import Generic, TypeVar

from .sequence import TokenSequence
from .waiting import WaitingQueue

S = TypeVar("S", bound=TokenSequence)


class LoraTurns(Generic[S]):
    """A sequence that finds no slot for its adapter lets later ones go first, but not for ever.

    Those of the base always may. Those of the adapters in the slots may until `patience` of them
    have, which keeps batches full. Then no more do, so a slot empties.
    """

    def __init__(
        self, slots: int, patience: int, waiting: WaitingQueue[S], *admitted: Collection[S]
    ) -> None:
        self._slots, self._patience = slots, patience
        self._waiting, self._admitted = waiting, admitted
        self._overtakes = 0

    def allowed(self) -> set[Hashable] | None:
        """The adapters that may start, among which None is the base. No set stands for all."""
        held = self._held()
        if len(held) <= self._slots or self._waiting.loras <= held:
            return None
        return held if self._overtakes < self._patience else {None}

    def count(self, sequence: S) -> None:
        """It is about to leave the queue."""
        if sequence.lora is not None:
            held = self._held() | {sequence.lora}
            ahead = itertools.takewhile(lambda each: each is not sequence, self._waiting)
            overtakes = len(held) > self._slots and any(each.lora not in held for each in ahead)
            self._overtakes = self._overtakes + 1 if overtakes else 0

    def _held(self) -> set[Hashable]:
        """With the base, which takes no slot."""
        return {None, *(each.lora for group in self._admitted for each in group)}
