"""The allocator of a model with recurrent state, which cannot be cut back to a shared prefix.

A sequence has one slot, which each step overwrites. A snapshot is a slot that a step wrote on its
way, or that a sequence left behind at a block's end. It costs no copy and no step, and it never
changes. Once its step is over nobody holds it, so it counts as free and starves no sequence.
"""

from collections.abc import Sequence

from ..cache.bundle_pool import Bundle, Prefix
from ..cache.groups import CacheGroups
from ..cache.resume import SNAPSHOT_INTERVAL, WAYPOINT_SPACING, waypoints
from .allocator import Hit
from .sequence import StateSlots, TokenSequence
from .windows import Windows

# Two, since a stop string or a template may cut an answer back past the last.
_TRAILING = 2
# A snapshot that this many sequences went on from is no one conversation's.
_SHARED = 2


class Snapshots(Windows):
    """A snapshot's worth is the number of tokens that it saves, beyond the one before it.

    So the answers that a template will rewrite, and the many questions after one long system
    prompt, do not push out what saves whole conversations.
    """

    def __init__(self, blocks: int, groups: CacheGroups, *, prefix_caching: bool) -> None:
        super().__init__(blocks, groups)
        self._kind = len(groups.kinds)
        self._prefix_caching = prefix_caching
        self._interval = max(1, SNAPSHOT_INTERVAL // self._block_size) * self._block_size
        self._unsettled: dict[TokenSequence, None] = {}
        self._unwritten: set[Bundle] = set()

    def begin_step(self) -> None:
        """Gives back the slots that only the last step needed."""
        for sequence in self._unsettled:
            self._settle(sequence)
        self._unsettled.clear()
        self._unwritten.clear()

    def advance(self, sequence: TokenSequence, start: int, end: int) -> None:
        """Chooses where a chunk leaves its state. Call it once the chunk's blocks are published."""
        state, size = _slots(sequence), self._block_size
        if state.source is not state.slot:
            self._unsettled[sequence] = None
        if state.export and (exported := sequence.exported) and start <= exported < end:
            state.export = self._capture(sequence, exported, start, state.export)
            self.pool.share(state.export)
            self._offer(sequence, exported, state.export)
        for position in range(start + -start % size, end, size):
            if self._lacks_snapshot(sequence, position):
                self._snapshot(sequence, position, start)

    def stretch_draft(self, sequence: TokenSequence, start: int, end: int) -> int:
        """Any draft token may be the last that is right, so each takes a slot. Returns how far."""
        state = _slots(sequence)
        for position in range(start + 1, end + 1):
            if (slot := self.pool.allocate_if_worth(self._kind, self._interval)) is None:
                return position - 1
            state.drafts.append((position, slot))
            self._unsettled[sequence] = None
        return end

    def release(self, sequence: TokenSequence) -> None:
        if state := sequence.state:
            if sequence in self._unsettled:
                del self._unsettled[sequence]
                self._settle(sequence)
            if state.source is state.slot and sequence.computed >= state.fetched:
                self._offer(sequence, sequence.computed, state.slot)
            for bundle in filter(None, (state.slot, state.export, state.borrowed)):
                self.pool.release(bundle)
            self._revalue(sequence, ended=True)
            sequence.state = None
        super().release(sequence)

    def hold(self, number: int, sequence: TokenSequence, tokens: int) -> tuple[int, ...]:
        """The slot's blocks come last: the state that is exported, or the room to fetch it to."""
        blocks, state = super().hold(number, sequence, tokens), _slots(sequence)
        slot, state.export = state.export, None
        if slot is None:
            self.pool.share(slot := state.slot)
        self._holds[number].append(slot)
        return (*blocks, *slot.blocks)

    def reset(self) -> None:
        super().reset()
        self._unsettled.clear()
        self._unwritten.clear()

    def look_up(self, sequence: TokenSequence) -> Hit:
        path, hits = self._find(sequence)
        source = self._source(sequence, path[:hits])
        return Hit(
            hits,
            lambda: self._admit_with_state(sequence, path[:hits], len(path)),
            next_step=source in self._unwritten,
        )

    def _has_state(self, sequence: TokenSequence, path: Sequence[Prefix]) -> bool:
        return path[-1].bundles[self._kind] is not None or self._fetches(sequence, len(path))

    def _fetches(self, sequence: TokenSequence, hits: int) -> bool:
        return (sequence.offered or 0) > hits * self._block_size

    def _source(self, sequence: TokenSequence, path: Sequence[Prefix]) -> Bundle | None:
        if not path or self._fetches(sequence, len(path)):
            return None
        return path[-1].bundles[self._kind]

    def _admit_with_state(self, sequence: TokenSequence, path: list[Prefix], shared: int) -> bool:
        pool, width = self.pool, self._widths[self._kind]
        source, exports = self._source(sequence, path), sequence.exported is not None
        needed = self._blocks_to_admit(sequence, path) + (1 + exports) * width
        cramped = source is not None and needed + width * (not source.references) > pool.free
        # With the whole pool to itself and no room for both, it overwrites the snapshot.
        if needed > pool.free or (cramped and pool.free < pool.total):
            return False
        if source:
            pool.share(source)
            source.resumes += 1
        parting = shared if shared > len(path) else 0
        self._take_blocks(sequence, path, parting)
        if source and cramped:
            pool.withdraw(slot := source)
        else:
            slot = pool.allocate(self._kind)
        fetched = (sequence.offered or 0) if self._fetches(sequence, len(path)) else 0
        size = self._block_size
        points = {point // size * size for point in sequence.resume_points}
        if source and source.resumes >= _SHARED:
            points.add(len(path) * size)
        sequence.state = StateSlots(
            slot=slot,
            source=slot if fetched else source,
            fetched=fetched,
            parting=parting * size,
            export=pool.allocate(self._kind) if exports else None,
            points=points,
            waypoints={point // size * size for point in waypoints(sequence.message_ends)},
        )
        self._revalue(sequence, ended=False)
        return True

    def _saves(self, sequence: TokenSequence, position: int) -> int:
        earlier = (point for point in _slots(sequence).points if point < position)
        kept = (point for point in earlier if not self._lacks_snapshot(sequence, point))
        return position - max(kept, default=0)

    def _worth(self, sequence: TokenSequence, position: int) -> int:
        """Once the sequence has gone past it."""
        state = _slots(sequence)
        if position in state.points:
            most = position
        elif position % self._interval:
            most = WAYPOINT_SPACING * (position in state.waypoints)
        else:
            most = self._interval
        return most and min(most, self._saves(sequence, position))

    def _lacks_snapshot(self, sequence: TokenSequence, position: int) -> bool:
        path, blocks = sequence.prefixes, position // self._block_size
        return 0 < blocks <= len(path) and not path[blocks - 1].bundles[self._kind]

    def _snapshot(self, sequence: TokenSequence, position: int, start: int) -> None:
        state = _slots(sequence)
        worth = self._worth(sequence, position)
        if trails := position + self._block_size >= len(sequence.tokens):
            self._retire_trailing(sequence)
            worth = max(worth, self._saves(sequence, position))
        if worth and (slot := self.pool.allocate_if_worth(self._kind, worth)):
            snapshot = self._capture(sequence, position, start, slot)
            self._offer(sequence, position, snapshot, worth)
            if position == state.parting:  # as if the other prompt had gone on from it
                snapshot.resumes += 1
            if trails:
                state.trailing.append((position, snapshot))

    def _capture(self, sequence: TokenSequence, position: int, start: int, slot: Bundle) -> Bundle:
        """What will hold the state at `position`, given a spare slot. It is held for the step."""
        state = _slots(sequence)
        self._unsettled[sequence] = None
        if position == start and state.source is state.slot:
            state.slot = slot
            return state.source
        if position == start and state.source:
            self.pool.release(slot)
            return state.source
        state.snapshots.append((position, slot))
        self._unwritten.add(slot)
        return slot

    def _retire_trailing(self, sequence: TokenSequence) -> None:
        """The answer has gone on. Its oldest snapshot makes room, and the next is first to go."""
        state = _slots(sequence)
        for age, (position, snapshot) in enumerate(reversed(state.trailing), 1):
            if snapshot.prefix and not snapshot.resumes:
                worth = self._worth(sequence, position)
                self.pool.revalue(snapshot, worth)
                if age >= _TRAILING and not (worth or snapshot.references):
                    self.pool.evict(snapshot)
        del state.trailing[: 1 - _TRAILING]

    def _offer(self, sequence: TokenSequence, position: int, slot: Bundle, worth: int = 0) -> None:
        """Makes a snapshot of it, if it is at the end of a block whose tokens are known."""
        blocks, within = divmod(position, self._block_size)
        if self._prefix_caching and not within and position <= len(sequence.tokens):
            while sequence.published < blocks:
                self.publish(sequence, sequence.published)
                sequence.published += 1
            if self._lacks_snapshot(sequence, position):
                slot.worth = worth or self._saves(sequence, position)
                self.pool.publish(slot, sequence.prefixes[blocks - 1])

    def _settle(self, sequence: TokenSequence) -> None:
        state = _slots(sequence)
        if state.borrowed:
            self.pool.release(state.borrowed)
        for _, snapshot in state.snapshots:
            self.pool.release(snapshot)
        if state.drafts:
            self._keep_accepted(sequence, [(state.drafts[0][0] - 1, state.slot), *state.drafts])
        state.source, state.snapshots, state.drafts = state.slot, [], []

    def _keep_accepted(self, sequence: TokenSequence, slots: Sequence[tuple[int, Bundle]]) -> None:
        state = _slots(sequence)
        for position, slot in slots:
            if position == sequence.computed:
                state.slot = slot
                continue
            if position < sequence.computed:
                self._offer(sequence, position, slot)
            if slot.prefix:
                self._retire_trailing(sequence)
                state.trailing.append((position, slot))
            self.pool.release(slot)

    def _revalue(self, sequence: TokenSequence, *, ended: bool) -> None:
        """This turn's snapshots take over from an earlier one's, and outlast none of their keys."""
        most = 0
        for blocks, prefix in reversed(list(enumerate(sequence.prefixes, 1))):
            position = blocks * self._block_size
            if snapshot := prefix.bundles[self._kind]:
                worth = self._worth(sequence, position)
                if ended and not most:
                    worth = max(worth, self._saves(sequence, position))
                if snapshot.resumes < _SHARED or worth >= snapshot.worth:
                    self.pool.revalue(snapshot, worth or min(position, WAYPOINT_SPACING))
                most = max(most, snapshot.worth, 1)
            for kind, window in enumerate(self._windows):
                if most and window is None and (bundle := prefix.bundles[kind]):
                    self.pool.want(bundle, most)


def _slots(sequence: TokenSequence) -> StateSlots:
    assert sequence.state
    return sequence.state
