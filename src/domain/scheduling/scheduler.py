"""Continuous batching: which tokens of which sequences run in the next step."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from ..cache.groups import CacheGroups
from ..cache.resume import state_transfer_end
from ..planning.footprint import StepLimits
from .allocator import Allocator, Loan, Pool
from .lora_turns import LoraTurns
from .sequence import TokenSequence
from .snapshots import Snapshots
from .waiting import WaitingQueue
from .whole_history import WholeHistory
from .windows import Windows

S = TypeVar("S", bound=TokenSequence)


class Chunk(NamedTuple, Generic[S]):
    """Positions `start` to `end` of a sequence. If it `samples`, the last gives a new token."""

    sequence: S
    start: int
    end: int
    samples: bool
    draft: Sequence[int] = ()
    """Guessed tokens that fill the last positions. Each of them gives a new token too."""


class Arrival(NamedTuple, Generic[S]):
    """An admitted sequence that was offered tokens. It is parked if it wants any of them."""

    sequence: S
    first: int
    end: int


class Scheduler(Generic[S]):
    """First come, first served. When blocks run out the newest sequence gives its own up.

    The oldest is never preempted and any one sequence fits the pool, so none starves. A long
    prompt lends up to half of each step to much shorter ones, so that it stalls nobody.

    Nor does a request of many sequences: they are admitted in turns with the next request's, and
    while another waits they keep no more than half of the batch.

    A pipeline has a step in each stage. A sequence then sits out until its token is back, and a
    step takes only its share of those that decode.
    """

    def __init__(
        self,
        blocks: int,
        block_size: int,
        limits: StepLimits,
        *,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
        groups: CacheGroups | None = None,
        lora_slots: int = 0,
        stages: int = 1,
    ) -> None:
        self._stages = stages
        self._snapshots = None
        if groups and groups.slot:
            self._snapshots = Snapshots(blocks, groups, prefix_caching=prefix_caching)
        self._allocator: Allocator = self._snapshots or (
            Windows(blocks, groups)
            if groups and groups.has_windows
            else WholeHistory(blocks, block_size)
        )
        self.running: dict[S, None] = {}
        self.waiting: WaitingQueue[S] = WaitingQueue()
        self.parked: set[S] = set()
        """They have their blocks, and wait for `resume`."""
        self.arrivals: list[Arrival[S]] = []
        self.preemptions = 0
        self.prefix_queries = 0
        self.prefix_hits = 0
        self._block_size = block_size
        self._limits = limits
        self._prefix_caching = prefix_caching
        self._long_rope_after = long_rope_after or math.inf
        # It did not fit, and nothing has changed. Asking again would cost its length every step.
        self._stuck: S | None = None
        self._free_when_stuck = 0
        self._deferred: set[S] = set()  # each keeps a place until its snapshot is written
        self._last_admitted: object = None
        self._oversized: object = None  # the group that has over half of the batch
        self._loan_numbers = itertools.count()
        self._loras: LoraTurns[S] | None = None
        if lora_slots:
            self._loras = LoraTurns(
                lora_slots, limits.sequences, self.waiting, self.running, self.parked
            )

    @property
    def pool(self) -> Pool:
        return self._allocator.pool

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: S) -> None:
        self.waiting.discard(sequence)
        self.running.pop(sequence, None)
        self.parked.discard(sequence)
        self._release(sequence)

    def resume(self, sequence: S, computed: int | None) -> None:
        """Ends a wait. The cache now holds `computed` tokens, or no more than it did."""
        if sequence in self.parked:
            self.parked.remove(sequence)
            self.running[sequence] = None
            if computed is not None:
                sequence.cache_hits = sequence.computed = computed
            elif sequence.tables:  # its windows and state were placed for the prompt's end
                sequence.cache_hits = None
                self._requeue(sequence)

    def transfer_end(self, prompt: int) -> int:
        """The tokens of a prompt that one engine computes for another, which runs the rest."""
        return state_transfer_end(prompt, self._block_size) if self._snapshots else prompt - 1

    def hold(self, sequence: S, tokens: int) -> Loan:
        """Keeps those tokens' blocks from reuse, whatever becomes of it, until `drop_hold`."""
        number = next(self._loan_numbers)
        return Loan(number, self._allocator.hold(number, sequence, tokens))

    def drop_hold(self, number: int) -> None:
        self._allocator.drop_hold(number)
        self._stuck = None

    def schedule(self) -> list[Chunk[S]]:
        """The next step. Its tokens count as computed: call `reset` if it does not run."""
        if self._snapshots:
            self._snapshots.begin_step()
            self._deferred.clear()
        self._share_batch()
        preemptions = self.preemptions
        ready, prefill = [], None
        for sequence in list(self.running):
            if sequence.paused or (sequence.in_flight and self._stages > 1):
                continue
            length = sequence.length
            if length < sequence.max_length and sequence in self.running and self._grow(sequence):
                ready.append(sequence)
                if prefill is None and length - sequence.computed > 1:
                    prefill = sequence
        may_admit = self.preemptions == preemptions
        room = self._limits.tokens
        if self._stages > 1:
            ready = self._share_of_stage(ready)
        if prefill:
            chunks = self._around_prefill(prefill, ready, may_admit)
            room -= sum(chunk.end - chunk.start for chunk in chunks)
        else:
            chunks = [self._take(sequence, 1) for sequence in ready[:room]]
            room -= len(chunks)
        while may_admit and room and self.waiting and (admitted := self._admit()):
            chunks.append(chunk := self._take(admitted, room))
            room -= chunk.end - chunk.start
        if self._loras:  # rows that lie together share one pass over their adapter's weights
            places = {chunk.sequence.lora: place for place, chunk in enumerate(chunks)}
            chunks.sort(key=lambda chunk: places[chunk.sequence.lora])
        return [chunk for chunk in chunks if chunk.end > chunk.start]

    def with_draft(self, chunk: Chunk[S], draft: Sequence[int]) -> Chunk[S]:
        """As much of the draft as free blocks hold. It counts as computed only once it is right."""
        end = self._allocator.stretch(chunk.sequence, chunk.end + len(draft))
        if not chunk.sequence.long_rope:
            end = int(min(end, self._long_rope_after))
        if self._snapshots:
            end = self._snapshots.stretch_draft(chunk.sequence, chunk.end, end)
        draft = draft[: end - chunk.end]
        return chunk._replace(end=chunk.end + len(draft), draft=draft)

    def take_back(self, sequence: S) -> None:
        """The last step gives it no token, so that position will run again. Not with a state."""
        sequence.computed -= 1
        sequence.in_flight -= 1

    def reset(self) -> None:
        """Forgets every sequence and everything cached. Held blocks stay held."""
        self._allocator.reset()
        for group in (self.running, self.waiting, self.parked, self.arrivals):
            group.clear()
        self._stuck = None

    def _share_of_stage(self, ready: Sequence[S]) -> list[S]:
        decoding = [sequence for sequence in ready if sequence.remaining == 1]
        later = set(decoding[-(-len(self.running) // self._stages) :])
        return [sequence for sequence in ready if sequence not in later]

    def _around_prefill(self, prefill: S, ready: Sequence[S], may_admit: bool) -> list[Chunk[S]]:
        """The oldest unfinished prompt keeps part of the step, and takes what the others leave."""
        chunks: list[Chunk[S]] = []
        room = self._limits.tokens

        def take(sequence: S, most: int) -> int:
            chunks.append(chunk := self._take(sequence, most))
            return chunk.end - chunk.start

        kept = min(prefill.remaining, room // 2, room - len(ready) + 1)
        if prefill.ranges:
            kept = max(kept, prefill.range_around(prefill.computed + 1)[1] - prefill.computed)
        for sequence in sorted(ready, key=lambda each: each.remaining):
            if sequence is not prefill and room > kept:
                room -= take(sequence, room - kept)
        # Another answer to the same prompt is never so short, and waits to share its blocks.
        while may_admit and room > kept and (short := self._admit(prefill)):
            room -= take(short, room - kept)
        take(prefill, room)
        return chunks

    def _share_batch(self) -> None:
        self._oversized, places = None, self._limits.sequences
        half = -(-places // 2)
        if len(self.running) <= half or not self.waiting:
            return
        [(group, count)] = Counter(each.group for each in self.running).most_common(1)
        if count > half:
            self._oversized = group
            full = len(self.running) + len(self.parked) >= places
            if full and self._first_waiting(group):
                self._preempt(next(each for each in reversed(self.running) if each.group is group))

    def _first_waiting(self, *skipped_groups: object) -> S | None:
        loras = self._loras.allowed() if self._loras else None
        return self.waiting.first(self._deferred, *skipped_groups, loras=loras)

    def _grow(self, sequence: S) -> bool:
        if sequence.length > self._long_rope_after and not sequence.long_rope:
            self._preempt(sequence)  # every key changes, so it starts again
            return False
        while not self._allocator.grow(sequence):
            if self._preempt(next(reversed(self.running))) is sequence:
                return False
        return True

    def _preempt(self, victim: S) -> S:
        self._requeue(victim)
        self.preemptions += 1
        return victim

    def _requeue(self, sequence: S) -> None:
        del self.running[sequence]
        self._release(sequence)
        self.waiting.prepend(sequence)
        self._last_admitted = None  # it keeps its place at the head of the queue

    def _release(self, sequence: S) -> None:
        self._allocator.release(sequence)
        sequence.computed, sequence.published, self._stuck = 0, 0, None

    def _admit(self, lender: S | None = None) -> S | None:
        """The next sequence that can run, after parking any before it that fetch their prompt."""
        while (sequence := self._give_blocks(lender)) is not None:
            if sequence in self._deferred:
                continue
            offered, sequence.offered = sequence.offered, None
            if offered is not None:
                self.arrivals.append(Arrival(sequence, sequence.computed, offered))
            if offered is None or offered <= sequence.computed:
                self.running[sequence] = None
                return sequence
            self.parked.add(sequence)
        return None

    def _give_blocks(self, lender: S | None) -> S | None:
        placed = len(self.running) + len(self.parked) + len(self._deferred)
        if not self.waiting or placed >= self._limits.sequences:
            return None
        served = lender.group if lender else self._last_admitted
        sequence = (
            self._first_waiting(served, self._oversized)
            or self._first_waiting(self._oversized)
            or self._first_waiting()
        )
        free = self.pool.free  # it grows with no release where windows pass blocks
        if sequence is None or (sequence is self._stuck and free <= self._free_when_stuck):
            return None
        if sequence.in_flight and self._stages > 1:  # it was preempted, and its token is not back
            return None
        sequence.long_rope = sequence.length > self._long_rope_after
        hits, admit, next_step = self._allocator.look_up(sequence)
        spared = max(hits * self._block_size, sequence.offered or 0)
        if lender and sequence.length - spared > lender.remaining // 2:
            return None
        if next_step:
            self._deferred.add(sequence)
            return sequence
        if not admit():
            self._stuck, self._free_when_stuck = sequence, free
            return None
        sequence.computed, sequence.published = hits * self._block_size, hits
        if sequence.cache_hits is None:
            sequence.cache_hits = sequence.computed
            self.prefix_queries += sequence.length
            self.prefix_hits += sequence.computed
        if self._loras:
            self._loras.count(sequence)
        self.waiting.discard(sequence)
        self._last_admitted = sequence.group
        return sequence

    def _take(self, sequence: S, room: int) -> Chunk[S]:
        start, length = sequence.computed, sequence.length
        end = min(length, start + room)
        if end - start > 1:  # a window has room for only so much of a prompt
            end = self._allocator.stretch(sequence, end)
        if sequence.ranges:
            end = max(start, sequence.range_around(end)[0])
        sequence.computed = end
        samples = end == length
        sequence.in_flight += samples
        if end - start > 1:  # it may offer blocks to share
            self._stuck = None
        # A layer stores the whole step before it attends, so this very step may share the blocks.
        full = min(end, len(sequence.tokens)) // self._block_size
        while self._prefix_caching and sequence.published < full:
            self._allocator.publish(sequence, sequence.published)
            sequence.published += 1
        if self._snapshots and end > start:
            self._snapshots.advance(sequence, start, end)
        return Chunk(sequence, start, end, samples)
