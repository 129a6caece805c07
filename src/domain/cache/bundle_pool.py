"""The pool of a model with windows or state: who holds each block, and which prefixes it can serve.

A prefix may have its early blocks in some layers, or in none. So prefixes form a tree of their own,
which outlives the blocks.
"""

import math
from collections.abc import Iterable, Sequence

import attrs

from .eviction import EvictionQueue
from .keys import BlockKey


@attrs.define(eq=False)
class Prefix:
    """Every token up to a block's end."""

    key: "tuple[Prefix | None, BlockKey]"
    bundles: "list[Bundle | None]"
    """By kind of layer: the last block's keys and values, or a snapshot, if they are cached."""
    users: int = 0
    """Its bundles, the prefixes that go on from it, and the sequences that end with it."""


@attrs.define(eq=False)
class Bundle:
    """A block for each group of one kind. They hold the same tokens, and come and go together."""

    kind: int
    blocks: Sequence[int]
    references: int = 1
    prefix: Prefix | None = None
    worth: int = 0
    """How much a resume point needs it. It is evicted the later for it."""
    resumes: int = 0
    """Of a snapshot: the sequences that have started from it."""


class BundlePool:
    """A freed bundle keeps its contents until its space is needed, and a valued one longest."""

    def __init__(self, blocks: int, widths: Sequence[int], held: Iterable[Bundle] = ()) -> None:
        """`widths` has each kind's count of blocks. `held` has a bundle once for each reference."""
        self.total, self._widths = blocks, widths
        held = list(held)
        for bundle in held:
            bundle.references, bundle.prefix, bundle.worth = 0, None, 0
        for bundle in held:
            bundle.references += 1
        taken = {block for bundle in held for block in bundle.blocks}
        self.free = blocks - len(taken)
        self._untouched = max(taken, default=-1) + 1
        self._empty = [block for block in range(self._untouched) if block not in taken]
        self._cached: EvictionQueue[Bundle] = EvictionQueue()
        self._prefixes: dict[tuple[Prefix | None, BlockKey], Prefix] = {}

    @property
    def prefixes(self) -> int:
        return len(self._prefixes)

    def allocate(self, kind: int) -> Bundle:
        """The caller has checked that so many blocks are free."""
        width, empty = self._widths[kind], self._empty
        self._make_room(width, math.inf)
        blocks = empty[-width:]
        del empty[-width:]
        self.free -= width
        return Bundle(kind, blocks)

    def allocate_if_worth(self, kind: int, worth: int) -> Bundle | None:
        """For what a sequence can do without. It evicts nothing that is worth more."""
        width = self._widths[kind]
        if width > self.free:
            return None
        if self._make_room(width, self._cached.priority(worth)):
            return self.allocate(kind)
        self._cached.age(worth * width / self.total)  # or what nobody uses would stay for ever
        return None

    def share(self, bundle: Bundle) -> None:
        if not bundle.references:
            self._cached.remove(bundle)
            self.free -= len(bundle.blocks)
        bundle.references += 1

    def release(self, bundle: Bundle, worth: int = 0) -> None:
        bundle.worth = max(bundle.worth, worth)
        bundle.references -= 1
        if not bundle.references:
            self.free += len(bundle.blocks)
            if bundle.prefix:
                self._cached.add(bundle, bundle.worth)
            else:
                self._empty += bundle.blocks

    def want(self, bundle: Bundle | None, worth: int = 1) -> None:
        """Keeps a cached bundle as long as if it had been released just now."""
        if bundle:
            self.share(bundle)
            self.release(bundle, worth)

    def revalue(self, bundle: Bundle, worth: int) -> None:
        """As `want`, but it may now be worth less."""
        bundle.worth = 0
        self.want(bundle, worth)

    def find(self, before: Prefix | None, last: BlockKey) -> Prefix | None:
        return self._prefixes.get((before, last))

    def extend(self, before: Prefix | None, last: BlockKey) -> Prefix:
        """The prefix that is a block longer. The caller now uses it in place of `before`."""
        key = (before, last)
        if (prefix := self._prefixes.get(key)) is None:
            prefix = self._prefixes[key] = Prefix(key, [None] * len(self._widths))
        elif before:
            before.users -= 1
        prefix.users += 1
        return prefix

    def publish(self, bundle: Bundle, prefix: Prefix) -> None:
        """Offers a full bundle for reuse. It takes the place of a copy that nobody holds."""
        copy = prefix.bundles[bundle.kind]
        if copy and copy.references:
            return
        prefix.users += 1
        if copy:
            bundle.worth = max(bundle.worth, copy.worth)
            self.evict(copy)
        prefix.bundles[bundle.kind], bundle.prefix = bundle, prefix

    def leave(self, prefix: Prefix | None) -> None:
        """Ends one use of it."""
        while prefix:
            prefix.users -= 1
            if prefix.users:
                return
            del self._prefixes[prefix.key]
            prefix = prefix.key[0]

    def withdraw(self, bundle: Bundle) -> None:
        """No longer offers it, so that its one holder may write to it."""
        if prefix := bundle.prefix:
            prefix.bundles[bundle.kind] = bundle.prefix = None
            self.leave(prefix)

    def evict(self, bundle: Bundle) -> None:
        """Of a cached bundle that nobody holds."""
        self._cached.remove(bundle)
        self._empty += bundle.blocks
        self.withdraw(bundle)

    def _make_room(self, width: int, priority: float) -> bool:
        """Blocks that were used before go first, since a host's untouched pages cost nothing."""
        empty = self._empty
        if (lacking := width - len(empty)) > 0:
            start, self._untouched = self._untouched, min(self.total, self._untouched + lacking)
            empty += range(start, self._untouched)
        while len(empty) < width:
            if (victim := self._cached.next_up_to(priority)) is None:
                return False
            self.evict(victim)
        return True
