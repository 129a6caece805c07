"""The allocator of a model whose layers all keep every token: a sequence has one block table."""

import functools
import itertools
from collections.abc import Sequence

from ..cache.block_pool import ROOT, BlockPool, CachedBlock
from .allocator import Hit
from .sequence import TokenSequence


class WholeHistory:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.pool = BlockPool(blocks)
        self._block_size = block_size
        self._holds: dict[int, Sequence[int]] = {}

    def look_up(self, sequence: TokenSequence) -> Hit:
        hits: list[CachedBlock] = []
        for index in range(sequence.reusable_blocks(self._block_size)):
            prefix = hits[-1].prefix if hits else ROOT
            hit = self.pool.find(prefix, sequence.block_tokens(index, self._block_size))
            if hit is None:
                break
            hits.append(hit)
        return Hit(len(hits), functools.partial(self._admit, sequence, hits))

    def grow(self, sequence: TokenSequence) -> bool:
        blocks, needed = sequence.blocks, -(-sequence.length // self._block_size)
        if needed < len(blocks):  # rejected draft tokens had the rest
            for block in reversed(blocks[needed:]):
                self.pool.release(block)
            sequence.blocks = blocks[:needed]
        return needed <= len(blocks) or self.stretch(sequence, sequence.length) == sequence.length

    def stretch(self, sequence: TokenSequence, end: int) -> int:
        blocks = sequence.blocks
        while len(blocks) * self._block_size < end and self.pool.free:
            blocks.append(self.pool.allocate())
        return min(end, len(blocks) * self._block_size)

    def publish(self, sequence: TokenSequence, index: int) -> None:
        tokens = sequence.block_tokens(index, self._block_size)
        sequence.prefix = self.pool.publish(sequence.blocks[index], sequence.prefix, tokens)

    def release(self, sequence: TokenSequence) -> None:
        # Last block first, so that a prefix outlives what follows it.
        for block in reversed(sequence.blocks):
            self.pool.release(block)
        sequence.blocks, sequence.prefix = [], ROOT

    def hold(self, number: int, sequence: TokenSequence, tokens: int) -> tuple[int, ...]:
        blocks = self._holds[number] = tuple(sequence.blocks[: -(-tokens // self._block_size)])
        for block in blocks:
            self.pool.share(block)
        return blocks

    def drop_hold(self, number: int) -> None:
        for block in reversed(self._holds.pop(number, ())):
            self.pool.release(block)

    def reset(self) -> None:
        self.pool = BlockPool(self.pool.total, itertools.chain(*self._holds.values()))

    def _admit(self, sequence: TokenSequence, hits: Sequence[CachedBlock]) -> bool:
        needed = -(-sequence.length // self._block_size)
        if needed - sum(self.pool.references(hit.block) > 0 for hit in hits) > self.pool.free:
            return False
        for hit in hits:
            self.pool.share(hit.block)
        sequence.blocks = [hit.block for hit in hits]
        # In order, so that neighbours can be sent or read as one run.
        sequence.blocks += sorted(self.pool.allocate() for _ in range(needed - len(hits)))
        sequence.prefix = hits[-1].prefix if hits else ROOT
        return True
