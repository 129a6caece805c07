"""The allocator of a model whose layers all keep every token: a sequence has one block table."""

import functools
import itertools
from collections.abc import Sequence

from ..cache.block_pool import ROOT, BlockPool
from .allocator import Hit
from .sequence import TokenSequence


class WholeHistory:
    def __init__(self, blocks: int, block_size: int) -> None:
        self.pool = BlockPool(blocks)
        self._block_size = block_size
        self._holds: dict[int, Sequence[int]] = {}

    def look_up(self, sequence: TokenSequence) -> Hit:
        hits, prefix = self.pool.find(sequence.reusable_keys(self._block_size))
        return Hit(len(hits), functools.partial(self._admit, sequence, hits, prefix))

    def grow(self, sequence: TokenSequence) -> bool:
        blocks, needed = sequence.blocks, -(-sequence.length // self._block_size)
        if needed < len(blocks):  # rejected draft tokens had the rest
            self.pool.release(blocks[needed:])
            sequence.blocks = blocks[:needed]
        return needed <= len(blocks) or self.stretch(sequence, sequence.length) == sequence.length

    def stretch(self, sequence: TokenSequence, end: int) -> int:
        blocks = sequence.blocks
        while len(blocks) * self._block_size < end and self.pool.free:
            blocks.append(self.pool.allocate())
        return min(end, len(blocks) * self._block_size)

    def publish(self, sequence: TokenSequence, index: int) -> None:
        key = sequence.block_key(index, self._block_size)
        sequence.prefix = self.pool.publish(sequence.blocks[index], sequence.prefix, key)

    def release(self, sequence: TokenSequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.prefix = [], ROOT

    def hold(self, number: int, sequence: TokenSequence, tokens: int) -> tuple[int, ...]:
        blocks = self._holds[number] = tuple(sequence.blocks[: -(-tokens // self._block_size)])
        self.pool.share(blocks)
        return blocks

    def drop_hold(self, number: int) -> None:
        self.pool.release(self._holds.pop(number, ()))

    def reset(self) -> None:
        self.pool = BlockPool(self.pool.total, itertools.chain(*self._holds.values()))

    def _admit(self, sequence: TokenSequence, hits: list[int], prefix: int) -> bool:
        needed = -(-sequence.length // self._block_size)
        if needed > self.pool.free and needed - self.pool.in_use(hits) > self.pool.free:
            return False
        self.pool.share(hits)
        # In order, so that neighbours can be sent or read as one run.
        sequence.blocks = hits + sorted(self.pool.allocate() for _ in range(needed - len(hits)))
        sequence.prefix = prefix
        return True
