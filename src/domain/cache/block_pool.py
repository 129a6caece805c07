"""Blocks of the KV cache: who holds each, and which prefixes they can serve again."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

ROOT = 0
"""The prefix that comes before a sequence's first block."""

CacheKey = int | bytes
"""A token's id, or a digest where more than its id decides its keys and values."""

_Content = tuple[int, tuple[CacheKey, ...]]


class _CachedBlock(NamedTuple):
    block: int
    prefix: int
    """Stands for every token up to this block's end. It is never reused, so nothing collides."""


class BlockPool:
    """Counts references to blocks. A freed block keeps its contents until its space is needed."""

    def __init__(self, blocks: int, held: Iterable[int] = ()) -> None:
        self.total = blocks
        self._references: dict[int, int] = dict(Counter(held))
        self._untouched = max(self._references, default=-1) + 1
        self._empty = [block for block in range(self._untouched) if block not in self._references]
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_content: dict[_Content, _CachedBlock] = {}
        self._contents: dict[int, _Content] = {}
        self._prefixes = itertools.count(ROOT + 1)

    @property
    def free(self) -> int:
        return self.total - len(self._references)

    def references(self, block: int) -> int:
        return self._references.get(block, 0)

    def allocate(self) -> int:
        """Takes a free block: an empty one if there is any, else the longest unused."""
        if self._empty:
            block = self._empty.pop()
        elif self._untouched < self.total:
            block, self._untouched = self._untouched, self._untouched + 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_content[self._contents.pop(block)]
        self._references[block] = 1
        return block

    def in_use(self, blocks: Iterable[int]) -> int:
        return sum(map(self._references.__contains__, blocks))

    # These take many blocks in a call, since a long prompt's first token waits for thousands.

    def share(self, blocks: Iterable[int]) -> None:
        references = self._references
        for block in blocks:
            if block in references:
                references[block] += 1
            else:
                references[block] = 1
                del self._evictable[block]

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, so that a prefix outlives what follows it."""
        references = self._references
        for block in reversed(blocks):
            if left := references.pop(block) - 1:
                references[block] = left
            elif block in self._contents:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def find(self, tokens: Iterable[tuple[CacheKey, ...]]) -> tuple[list[int], int]:
        """The cached blocks that a sequence starts with, and the prefix that ends with them."""
        blocks, prefix, cached = [], ROOT, self._by_content.get
        for each in tokens:
            if (hit := cached((prefix, each))) is None:
                break
            blocks.append(hit.block)
            prefix = hit.prefix
        return blocks, prefix

    def publish(self, block: int, prefix: int, tokens: tuple[CacheKey, ...]) -> int:
        """Offers a full block for reuse, and returns the prefix that ends with it."""
        content = (prefix, tokens)
        if content not in self._by_content:
            self._by_content[content] = _CachedBlock(block, next(self._prefixes))
            self._contents[block] = content
        return self._by_content[content].prefix
