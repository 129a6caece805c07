"""Blocks of the KV cache: who holds each, and which prefixes they can serve again."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

from .keys import BlockKey

ROOT = 0
"""The prefix that comes before a sequence's first block."""

# A prefix stands for every token up to a block's end. It is never reused, so nothing collides.
_Content = tuple[int, BlockKey]


class BlockPool:
    """Counts references to blocks. A freed block keeps its contents until its space is needed."""

    def __init__(self, blocks: int, held: Iterable[int] = ()) -> None:
        self.total = blocks
        counts = Counter(held)
        # It ends with the last block that was ever used.
        self._references = [counts[block] for block in range(max(counts, default=-1) + 1)]
        self._empty = [block for block, count in enumerate(self._references) if not count]
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_content: dict[_Content, tuple[int, int]] = {}  # the block, and its prefix
        self._contents: dict[int, _Content] = {}
        self._prefixes = itertools.count(ROOT + 1)

    @property
    def free(self) -> int:
        return self.total - len(self._references) + len(self._empty) + len(self._evictable)

    def references(self, block: int) -> int:
        return self._references[block] if block < len(self._references) else 0

    def allocate(self) -> int:
        """Takes a free block: an empty one if there is any, else the longest unused."""
        if self._empty:
            block = self._empty.pop()
        elif (block := len(self._references)) < self.total:
            self._references.append(0)
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_content[self._contents.pop(block)]
        self._references[block] = 1
        return block

    def in_use(self, blocks: Iterable[int]) -> int:
        return sum(self._references[block] > 0 for block in blocks)

    # These take many blocks in a call, since a long prompt's first token waits for thousands.

    def share(self, blocks: Iterable[int]) -> None:
        references, evictable = self._references, self._evictable
        for block in blocks:
            if not references[block]:
                del evictable[block]
            references[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        """The last goes first, so that a prefix outlives what follows it."""
        references, evictable = self._references, self._evictable
        for block in reversed(blocks):
            assert references[block], "The block is already free."
            references[block] -= 1
            if references[block]:
                continue
            if block in self._contents:
                evictable[block] = None
            else:
                self._empty.append(block)

    def find(self, keys: Iterable[BlockKey]) -> tuple[list[int], int]:
        """The cached blocks that a sequence starts with, and the prefix that ends with them."""
        blocks, prefix, cached = [], ROOT, self._by_content.get
        for key in keys:
            if (hit := cached((prefix, key))) is None:
                break
            block, prefix = hit
            blocks.append(block)
        return blocks, prefix

    def publish(self, block: int, prefix: int, key: BlockKey) -> int:
        """Offers a full block for reuse, and returns the prefix that ends with it."""
        content = (prefix, key)
        if content not in self._by_content:
            self._by_content[content] = (block, next(self._prefixes))
            self._contents[block] = content
        return self._by_content[content][1]
