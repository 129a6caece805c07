"""The allocator of a model with windows, whose layers give back the blocks that they have passed.

A passed entry of a table names the blank block, which is the one after the pool's last. Nothing
writes to it, so a kernel that reads before its window finds zeros, and never another's keys.
"""

import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence

import attrs

from ..cache.bundle_pool import Bundle, BundlePool, Prefix
from ..cache.groups import CacheGroups
from ..cache.resume import resume_points, transfer_start, window_start
from .allocator import Hit
from .sequence import KindTables, TokenSequence

_ENDLESS = 1 << 40


class Windows:
    def __init__(self, blocks: int, groups: CacheGroups) -> None:
        self._block_size = groups.block_size
        self._windows = [kind.window for kind in groups.kinds]
        self._widths = [len(kind.groups) for kind in groups.kinds]
        self._widths += [groups.slot.blocks] if groups.slot else []
        self._spans = [groups.entries(kind, _ENDLESS) for kind in groups.kinds]
        self._holds: dict[int, list[Bundle]] = {}
        self.pool = BundlePool(blocks, self._widths)

    def look_up(self, sequence: TokenSequence) -> Hit:
        path, hits = self._find(sequence)
        return Hit(hits, functools.partial(self._admit, sequence, path[:hits], len(path)))

    def grow(self, sequence: TokenSequence) -> bool:
        # The window of the last block boundary stays, so that a later prompt can resume there.
        boundary = (sequence.computed - 1) // self._block_size
        entries = -(-sequence.length // self._block_size)
        if sequence.grown == (boundary, entries):
            return True
        for kind, tables in enumerate(sequence.tables):
            self._pass(sequence, kind, tables, self._first(kind, boundary, sequence.exported))
            if tables.end > entries:  # rejected draft tokens had the rest
                sequence.tables[kind] = self._cut(tables, entries)
        for kind, tables in enumerate(sequence.tables):
            for _ in range(tables.end, min(entries, tables.first + self._spans[kind])):
                if self.pool.free < tables.width:
                    return False
                tables.append(self.pool.allocate(kind))
        sequence.grown = (boundary, entries)
        return True

    def stretch(self, sequence: TokenSequence, end: int) -> int:
        every = sequence.tables
        for index in range(min(each.end for each in every), -(-end // self._block_size)):
            short = [kind for kind, tables in enumerate(every) if tables.end == index]
            if sum(self._widths[kind] for kind in short) > self.pool.free:
                return index * self._block_size
            for kind in short:
                every[kind].append(self.pool.allocate(kind))
            sequence.grown = None
        return end

    def publish(self, sequence: TokenSequence, index: int) -> None:
        path, key = sequence.prefixes, sequence.block_key(index, self._block_size)
        path.append(self.pool.extend(path[-1] if path else None, key))
        for tables in sequence.tables:
            if index >= max(tables.first, tables.whole_from):
                self.pool.publish(tables.held[index - tables.first], path[index])

    def release(self, sequence: TokenSequence) -> None:
        """Last block first, so that a prefix and its resume points outlive what follows them."""
        path, every = sequence.prefixes, sequence.tables
        points = (*sequence.resume_points, len(path) * self._block_size)
        wanted = [set(itertools.chain(*self._needed(kind, points))) for kind in range(len(every))]
        for index in reversed(range(max((tables.end for tables in every), default=0))):
            for kind, tables in enumerate(every):
                if tables.first <= index < tables.end:
                    self._give_back(sequence, tables, index, index in wanted[kind])
                elif index < len(path) and index in wanted[kind]:
                    self.pool.want(path[index].bundles[kind])
        self.pool.leave(path[-1] if path else None)
        sequence.tables, sequence.prefixes, sequence.grown = [], [], None

    def hold(self, number: int, sequence: TokenSequence, tokens: int) -> tuple[int, ...]:
        entries, every = -(-tokens // self._block_size), sequence.tables
        self._holds[number] = [
            tables.held[index - tables.first]
            for index in range(entries)
            for tables in every
            if index >= tables.first
        ]
        for bundle in self._holds[number]:
            self.pool.share(bundle)
        return tuple(
            block
            for index in range(entries)
            for tables in every
            for block in tables.blocks[index * tables.width : (index + 1) * tables.width]
        )

    def drop_hold(self, number: int) -> None:
        for bundle in reversed(self._holds.pop(number, ())):
            self.pool.release(bundle)

    def reset(self) -> None:
        held = itertools.chain(*self._holds.values())
        self.pool = BundlePool(self.pool.total, self._widths, held)

    def _find(self, sequence: TokenSequence) -> tuple[list[Prefix], int]:
        """Its known prefixes, and the longest for which every kind has what the next token sees."""
        path: list[Prefix] = []
        hits, unbroken_from = 0, [0] * len(self._windows)
        for key in sequence.reusable_keys(self._block_size):
            if (prefix := self.pool.find(path[-1] if path else None, key)) is None:
                break
            path.append(prefix)
            for kind in range(len(unbroken_from)):
                if prefix.bundles[kind] is None:
                    unbroken_from[kind] = len(path)
            if self._has_state(sequence, path) and all(
                not start or start <= self._first_held(sequence, kind, len(path))
                for kind, start in enumerate(unbroken_from)
            ):
                hits = len(path)
        return path, hits

    def _has_state(self, sequence: TokenSequence, path: Sequence[Prefix]) -> bool:
        """Whether the layers that have no tables can go on from the end of that path."""
        return True

    def _first(self, kind: int, boundary: int, exported: int | None = None) -> int:
        """The first entry that a kind needs to go on from that block, and to send its prompt."""
        window = self._windows[kind]
        start = window_start(max(0, boundary) * self._block_size, window)
        if exported is not None:
            start = min(start, transfer_start(exported, window))
        return start // self._block_size

    def _first_held(self, sequence: TokenSequence, kind: int, hits: int) -> int:
        """On admission. A fetch brings a window of its own, and takes it past all the rest."""
        first = self._first(kind, hits, sequence.exported)
        return max(first, self._fetched_from(sequence, kind, hits) // self._block_size)

    def _fetched_from(self, sequence: TokenSequence, kind: int, hits: int) -> int:
        end = sequence.offered or 0
        return transfer_start(end, self._windows[kind]) if end > hits * self._block_size else 0

    def _needed(self, kind: int, points: Sequence[int]) -> list[range]:
        """The entries from which a kind resumes at the last boundary before each point."""
        boundaries = (point // self._block_size for point in points)
        return [range(self._first(kind, boundary), boundary) for boundary in boundaries]

    def _admit(self, sequence: TokenSequence, path: list[Prefix], shared: int) -> bool:
        if self._blocks_to_admit(sequence, path) > self.pool.free:
            return False
        self._take_blocks(sequence, path, shared)
        return True

    def _entries(
        self, sequence: TokenSequence, path: Sequence[Prefix]
    ) -> Iterator[tuple[range, list[Bundle]]]:
        """By kind: those that it holds on admission, and the cached bundles of the first ones."""
        for kind, span in enumerate(self._spans):
            first = self._first_held(sequence, kind, len(path))
            end = min(-(-sequence.length // self._block_size), first + span)
            yield range(first, end), [b for prefix in path[first:] if (b := prefix.bundles[kind])]

    def _blocks_to_admit(self, sequence: TokenSequence, path: Sequence[Prefix]) -> int:
        return sum(
            self._widths[kind] * (len(entries) - sum(bundle.references > 0 for bundle in cached))
            for kind, (entries, cached) in enumerate(self._entries(sequence, path))
        )

    def _take_blocks(self, sequence: TokenSequence, path: list[Prefix], shared: int) -> None:
        size, layouts = self._block_size, list(self._entries(sequence, path))
        if path:
            path[-1].users += 1
        sequence.prefixes, sequence.tables = path, []
        for kind, (entries, cached) in enumerate(layouts):
            width, first = self._widths[kind], entries.start
            whole_from = -(-self._fetched_from(sequence, kind, len(path)) // size)
            tables = KindTables(width, self._blank(first * width), first, [], whole_from)
            sequence.tables.append(tables)
            for bundle in cached:
                self.pool.share(bundle)
                tables.append(bundle)
        for kind, (tables, (entries, _)) in enumerate(zip(sequence.tables, layouts, strict=True)):
            for _ in range(tables.end, entries.stop):
                tables.append(self.pool.allocate(kind))
        if not sequence.resume_points:  # after a preemption, its answer would pass for its prompt
            reach = max(filter(None, self._windows), default=None)
            sequence.resume_points = resume_points(
                len(sequence.tokens), shared * size, reach, sequence.message_ends
            )

    def _pass(self, sequence: TokenSequence, kind: int, tables: KindTables, first: int) -> None:
        if first <= tables.first:
            return
        wanted = self._needed(kind, sequence.resume_points)
        for index in range(tables.first, first):
            self._give_back(sequence, tables, index, any(index in each for each in wanted))
        count, width = first - tables.first, tables.width
        tables.blocks[tables.first * width : first * width] = self._blank(count * width)
        del tables.held[:count]
        tables.first = first

    def _cut(self, tables: KindTables, end: int) -> KindTables:
        """A new object, as the device's copy of an old one is only ever added to."""
        kept = end - tables.first
        for bundle in reversed(tables.held[kept:]):
            self.pool.release(bundle)
        blocks = tables.blocks[: end * tables.width]
        return attrs.evolve(tables, blocks=blocks, held=tables.held[:kept])

    def _give_back(
        self, sequence: TokenSequence, tables: KindTables, index: int, wanted: bool
    ) -> None:
        bundle = tables.held[index - tables.first]
        # When it was full, another sequence may have held a copy.
        if not bundle.prefix and tables.whole_from <= index < len(sequence.prefixes):
            self.pool.publish(bundle, sequence.prefixes[index])
        self.pool.release(bundle, worth=int(wanted))

    def _blank(self, count: int) -> "array[int]":
        return array("i", [self.pool.total]) * count
