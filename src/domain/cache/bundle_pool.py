"""The pool of a model with windows: who holds each block, and which prefixes can be served again.

A prefix may have its early blocks in some layers, or in none. So prefixes form a tree of their own,
which outlives the blocks.
"""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

import attrs

from .block_pool import CacheKey


@attrs.define(eq=False)
class Prefix:
    """Every token up to a block's end."""

    key: "tuple[Prefix | None, tuple[CacheKey, ...]]"
    bundles: "list[Bundle | None]"
    """By kind of layer: the last block's keys and values, if they are cached."""
    users: int = 0
    """Its bundles, the prefixes that go on from it, and the sequences that end with it."""


@attrs.define(eq=False)
class Bundle:
    """A block for each group of one kind. They hold the same tokens, and come and go together."""

    kind: int
    blocks: Sequence[int]
    references: int = 1
    prefix: Prefix | None = None
    wanted: bool = False
    """A resume point needs it."""


class BundlePool:
    """A freed bundle keeps its contents until its space is needed, and a wanted one longest."""

    def __init__(self, blocks: int, widths: Sequence[int], held: Iterable[Bundle] = ()) -> None:
        """`widths` has each kind's count of groups. `held` has a bundle once for each reference."""
        self.total, self._widths = blocks, widths
        held = list(held)
        for bundle in held:
            bundle.references, bundle.prefix = 0, None
        for bundle in held:
            bundle.references += 1
        taken = {block for bundle in held for block in bundle.blocks}
        self.free = blocks - len(taken)
        self._untouched = max(taken, default=-1) + 1
        self._empty = [block for block in range(self._untouched) if block not in taken]
        self._spare: OrderedDict[Bundle, None] = OrderedDict()
        self._wanted: OrderedDict[Bundle, None] = OrderedDict()
        self._prefixes: dict[tuple[Prefix | None, tuple[CacheKey, ...]], Prefix] = {}

    @property
    def prefixes(self) -> int:
        return len(self._prefixes)

    def allocate(self, kind: int) -> Bundle:
        """The caller has checked that so many blocks are free."""
        width, empty = self._widths[kind], self._empty
        if (lacking := width - len(empty)) > 0:
            start, self._untouched = self._untouched, min(self.total, self._untouched + lacking)
            empty += range(start, self._untouched)
        while len(empty) < width:
            self._evict(next(iter(self._spare or self._wanted)))
        blocks = empty[-width:]
        del empty[-width:]
        self.free -= width
        return Bundle(kind, blocks)

    def share(self, bundle: Bundle) -> None:
        if not bundle.references:
            del self._queue(bundle)[bundle]
            self.free -= len(bundle.blocks)
        bundle.references += 1

    def release(self, bundle: Bundle, *, wanted: bool = False) -> None:
        bundle.wanted |= wanted
        bundle.references -= 1
        if not bundle.references:
            self.free += len(bundle.blocks)
            if bundle.prefix:
                self._queue(bundle)[bundle] = None
            else:
                self._empty += bundle.blocks

    def want(self, bundle: Bundle | None) -> None:
        """Keeps a cached bundle as long as if it had been released just now."""
        if bundle:
            self.share(bundle)
            self.release(bundle, wanted=True)

    def find(self, before: Prefix | None, tokens: tuple[CacheKey, ...]) -> Prefix | None:
        return self._prefixes.get((before, tokens))

    def extend(self, before: Prefix | None, tokens: tuple[CacheKey, ...]) -> Prefix:
        """The prefix that is a block longer. The caller now uses it in place of `before`."""
        key = (before, tokens)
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
            bundle.wanted |= copy.wanted
            self._evict(copy)
        prefix.bundles[bundle.kind], bundle.prefix = bundle, prefix

    def leave(self, prefix: Prefix | None) -> None:
        """Ends one use of it."""
        while prefix:
            prefix.users -= 1
            if prefix.users:
                return
            del self._prefixes[prefix.key]
            prefix = prefix.key[0]

    def _queue(self, bundle: Bundle) -> OrderedDict[Bundle, None]:
        return self._wanted if bundle.wanted else self._spare

    def _evict(self, bundle: Bundle) -> None:
        del self._queue(bundle)[bundle]
        self._empty += bundle.blocks
        if prefix := bundle.prefix:
            prefix.bundles[bundle.kind] = bundle.prefix = None
            self.leave(prefix)
