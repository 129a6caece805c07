"""Continuous batching: which tokens of which sequences run in the next step."""

import bisect
import itertools
import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import attrs

from ..cache.block_pool import ROOT, BlockPool, CachedBlock, CacheKey
from ..planning.footprint import StepLimits


@attrs.define(eq=False)
class TokenSequence:
    """A prompt and its answer so far, and how much of them the cache holds."""

    tokens: list[int]
    max_length: int
    reusable: int | None = None
    """The most tokens that may come from the prefix cache. Scoring a prompt has to run it."""
    in_flight: int = 0
    """Tokens that a launched step is still sampling."""
    computed: int = 0
    blocks: list[int] = attrs.Factory(list)
    published: int = 0
    prefix: int = ROOT
    cache_hits: int | None = None
    """Tokens that the prefix cache supplied when it was first admitted."""
    keys: Sequence[CacheKey] = ()
    """What the prefix cache knows the first tokens by, where their ids do not say it all."""
    ranges: Sequence[tuple[int, int]] = ()
    """Runs of tokens that attend to each other, in order. No step ends inside one."""
    offered: int | None = None
    """Tokens that another engine can supply, until it is admitted."""
    paused: bool = False
    """The host is still working on its last token, so it sits out."""
    long_rope: bool = False
    """Its keys in the cache are rotated for a sequence that is past `long_rope_after`."""
    group: object = attrs.Factory(object)
    """The same for all the sequences of one request."""

    @property
    def length(self) -> int:
        return len(self.tokens) + self.in_flight

    @property
    def remaining(self) -> int:
        return self.length - self.computed

    def range_around(self, cut: int) -> tuple[int, int]:
        """The range that ending a step at `cut` would split, or else an empty one there."""
        index = bisect.bisect_left(self.ranges, (cut,)) - 1
        return self.ranges[index] if index >= 0 and cut < self.ranges[index][1] else (cut, cut)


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
    """

    def __init__(
        self,
        blocks: int,
        block_size: int,
        limits: StepLimits,
        *,
        prefix_caching: bool = True,
        long_rope_after: int | None = None,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.running: dict[S, None] = {}
        self.waiting: OrderedDict[S, None] = OrderedDict()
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
        self._last_admitted: object = None
        self._oversized: object = None  # the group that has over half of the batch
        self._holds: dict[int, Sequence[int]] = {}
        self._hold_numbers = itertools.count()

    def add(self, sequence: S) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: S) -> None:
        self.waiting.pop(sequence, None)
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

    def hold(self, blocks: Sequence[int]) -> int:
        """Keeps blocks from reuse, whatever becomes of their sequence, until `drop_hold`."""
        for block in blocks:
            self.pool.share(block)
        self._holds[number := next(self._hold_numbers)] = blocks
        return number

    def drop_hold(self, number: int) -> None:
        for block in reversed(self._holds.pop(number, ())):
            self.pool.release(block)
        self._stuck = None

    def schedule(self) -> list[Chunk[S]]:
        """The next step. Its tokens count as computed: call `reset` if it does not run."""
        self._share_batch()
        preemptions = self.preemptions
        ready = [
            sequence
            for sequence in list(self.running)
            if not sequence.paused
            and sequence.length < sequence.max_length
            and sequence in self.running
            and self._grow(sequence)
        ]
        may_admit = self.preemptions == preemptions
        chunks: list[Chunk[S]] = []
        room = self._limits.tokens

        def take(sequence: S, most: int) -> int:
            chunk = self._take(sequence, most)
            if chunk.end > chunk.start:
                chunks.append(chunk)
            return chunk.end - chunk.start

        prefill = next((sequence for sequence in ready if sequence.remaining > 1), None)
        kept = min(prefill.remaining, room // 2, room - len(ready) + 1) if prefill else 0
        if prefill and prefill.ranges:
            kept = max(kept, prefill.range_around(prefill.computed + 1)[1] - prefill.computed)
        for sequence in sorted(ready, key=lambda each: each.remaining):
            if sequence is not prefill and room > kept:
                room -= take(sequence, room - kept)
        if prefill:
            # Another answer to the same prompt is never so short, and waits to share its blocks.
            while may_admit and room > kept and (short := self._admit(prefill)):
                room -= take(short, room - kept)
            room -= take(prefill, room)
        while may_admit and room and (admitted := self._admit()):
            room -= take(admitted, room)
        return chunks

    def with_draft(self, chunk: Chunk[S], draft: Sequence[int]) -> Chunk[S]:
        """As much of the draft as free blocks hold. It counts as computed only once it is right."""
        blocks = chunk.sequence.blocks
        while len(blocks) < self.blocks_for(chunk.end + len(draft)) and self.pool.free:
            blocks.append(self.pool.allocate())
        end = len(blocks) * self._block_size
        if not chunk.sequence.long_rope:
            end = int(min(end, self._long_rope_after))
        draft = draft[: end - chunk.end]
        return chunk._replace(end=chunk.end + len(draft), draft=draft)

    def reset(self) -> None:
        """Forgets every sequence and everything cached. Held blocks stay held."""
        self.pool = BlockPool(self.pool.total, itertools.chain(*self._holds.values()))
        for group in (self.running, self.waiting, self.parked, self.arrivals):
            group.clear()
        self._stuck = None

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _share_batch(self) -> None:
        self._oversized, places = None, self._limits.sequences
        if not self.waiting or not self.running:
            return
        [(group, count)] = Counter(each.group for each in self.running).most_common(1)
        if count > -(-places // 2):
            self._oversized = group
            full = len(self.running) + len(self.parked) >= places
            if full and self._first_waiting(group):
                self._preempt(next(each for each in reversed(self.running) if each.group is group))

    def _first_waiting(self, *passed_over: object) -> S | None:
        return next((s for s in self.waiting if s.group not in passed_over and not s.paused), None)

    def _grow(self, sequence: S) -> bool:
        if sequence.length > self._long_rope_after and not sequence.long_rope:
            self._preempt(sequence)  # every key changes, so it starts again
            return False
        while len(sequence.blocks) < self.blocks_for(sequence.length):
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
            elif self._preempt(next(reversed(self.running))) is sequence:
                return False
        return True

    def _preempt(self, victim: S) -> S:
        del self.running[victim]
        self._release(victim)
        self.waiting[victim] = None
        self.waiting.move_to_end(victim, last=False)
        self._last_admitted = None  # it keeps its place at the head of the queue
        self.preemptions += 1
        return victim

    def _release(self, sequence: S) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(sequence.blocks):
            self.pool.release(block)
        sequence.blocks, self._stuck = [], None
        sequence.computed, sequence.published, sequence.prefix = 0, 0, ROOT

    def _admit(self, lender: S | None = None) -> S | None:
        """The next sequence that can run, after parking any before it that fetch their prompt."""
        while (sequence := self._give_blocks(lender)) is not None:
            offered, sequence.offered = sequence.offered, None
            if offered is not None:
                self.arrivals.append(Arrival(sequence, sequence.computed, offered))
            if offered is None or offered <= sequence.computed:
                self.running[sequence] = None
                return sequence
            self.parked.add(sequence)
        return None

    def _give_blocks(self, lender: S | None) -> S | None:
        if not self.waiting or len(self.running) + len(self.parked) >= self._limits.sequences:
            return None
        served = lender.group if lender else self._last_admitted
        sequence = (
            self._first_waiting(served, self._oversized)
            or self._first_waiting(self._oversized)
            or self._first_waiting()
        )
        if sequence is None or sequence is self._stuck:
            return None
        sequence.long_rope = sequence.length > self._long_rope_after
        hits = self._cached_prefix(sequence)
        spared = max(len(hits) * self._block_size, sequence.offered or 0)
        if lender and sequence.length - spared > lender.remaining // 2:
            return None
        # Room for the whole prompt is taken at once: half a prefill would only be thrown away.
        needed = self.blocks_for(sequence.length)
        if needed - sum(self.pool.references(hit.block) > 0 for hit in hits) > self.pool.free:
            self._stuck = sequence
            return None
        for hit in hits:
            self.pool.share(hit.block)
        sequence.blocks = [hit.block for hit in hits]
        # In order, so that neighbours can be sent or read as one run.
        sequence.blocks += sorted(self.pool.allocate() for _ in range(needed - len(hits)))
        sequence.computed = len(hits) * self._block_size
        sequence.published, sequence.prefix = len(hits), hits[-1].prefix if hits else ROOT
        if sequence.cache_hits is None:
            sequence.cache_hits = sequence.computed
            self.prefix_queries += sequence.length
            self.prefix_hits += sequence.computed
        del self.waiting[sequence]
        self._last_admitted = sequence.group
        return sequence

    def _cached_prefix(self, sequence: S) -> list[CachedBlock]:
        # The last token always runs: its logits are not in the cache.
        limit = len(sequence.tokens) - 1 if sequence.reusable is None else sequence.reusable
        hits: list[CachedBlock] = []
        for index in range(limit // self._block_size):
            prefix = hits[-1].prefix if hits else ROOT
            hit = self.pool.find(prefix, self._block_tokens(sequence, index))
            if hit is None:
                break
            hits.append(hit)
        return hits

    def _take(self, sequence: S, room: int) -> Chunk[S]:
        start = sequence.computed
        end = min(sequence.length, start + room)
        if sequence.ranges:
            end = max(start, sequence.range_around(end)[0])
        sequence.computed = end
        samples = end == sequence.length
        sequence.in_flight += samples
        if end - start > 1:  # it may offer blocks to share
            self._stuck = None
        # A layer stores the whole step before it attends, so this very step may share the blocks.
        full = min(end, len(sequence.tokens)) // self._block_size
        while self._prefix_caching and sequence.published < full:
            index = sequence.published
            tokens = self._block_tokens(sequence, index)
            sequence.prefix = self.pool.publish(sequence.blocks[index], sequence.prefix, tokens)
            sequence.published += 1
        return Chunk(sequence, start, end, samples)

    def _block_tokens(self, sequence: S, index: int) -> tuple[CacheKey, ...]:
        start, end = index * self._block_size, (index + 1) * self._block_size
        keys = sequence.keys[start:end]
        mark = (b"long rope",) if sequence.long_rope and not index else ()
        return (*mark, *keys, *sequence.tokens[start + len(keys) : end])
