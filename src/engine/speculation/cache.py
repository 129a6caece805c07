"""The KV cache of a draft model or head. It has blocks and a prefix cache of its own.

So it can fall behind its target at no cost, whatever that keeps: windows, state or fetched blocks.
"""

from collections.abc import Container, Iterator

from ...domain.cache.keys import BlockKey
from ...domain.planning.plan import Plan
from ...domain.scheduling.sequence import TokenSequence
from ...domain.scheduling.whole_history import WholeHistory
from ..requests.completion import Completion


class DraftSequence(TokenSequence):
    """Its tokens are those that the draft has run. The first `settled` will not be taken back."""

    def __init__(self, completion: Completion, reusable: int) -> None:
        super().__init__([0] * reusable, completion.max_length, reusable)
        self.completion = completion
        self.settled = 0
        self.skipped = 0
        """The target's positions that it has no rows for. With any, its blocks are not shared."""

    def block_key(self, index: int, block_size: int) -> BlockKey:
        """The target's, so that a salt or an API key keeps these blocks apart too."""
        return self.completion.block_key(index, block_size)

    def block_keys(self, block_size: int) -> Iterator[BlockKey]:
        return self.completion.block_keys(block_size)


class DraftCache:
    def __init__(self, plan: Plan) -> None:
        self._blocks = WholeHistory(plan.memory.blocks, plan.block_size)
        self._block_size, self.context = plan.block_size, plan.max_model_len
        self._prefix_caching = plan.options.enable_prefix_caching
        self.sequences: dict[Completion, DraftSequence] = {}

    def has_room(self, completion: Completion, length: int) -> bool:
        held = len(self.sequences[completion].blocks) if completion in self.sequences else 0
        wanted = -(-length // self._block_size) - held
        return length <= self.context and wanted <= self._blocks.pool.free

    def open(self, completion: Completion, reusable: int) -> DraftSequence | None:
        """It starts with as many of the first `reusable` rows as are cached."""
        sequence = DraftSequence(completion, min(reusable, self.context))
        hits, admit, _ = self._blocks.look_up(sequence)
        sequence.settled, sequence.published = hits * self._block_size, hits
        del sequence.tokens[sequence.settled :]
        if not admit():
            return None
        self.sequences[completion] = sequence
        return sequence

    def extend(self, sequence: DraftSequence, tokens: list[int]) -> bool:
        """Takes all of them, or none."""
        end = len(sequence.tokens) + len(tokens)
        if not self.has_room(sequence.completion, end):
            return False
        self._blocks.stretch(sequence, end)
        sequence.tokens += tokens
        return True

    def settle(self, sequence: DraftSequence, rows: int) -> None:
        sequence.settled = rows
        shared = self._prefix_caching and not sequence.skipped
        while shared and sequence.published < rows // self._block_size:
            self._blocks.publish(sequence, sequence.published)
            sequence.published += 1

    def release(self, completion: Completion) -> None:
        self._blocks.release(self.sequences.pop(completion))

    def keep_only(self, running: Container[Completion]) -> None:
        for completion in [each for each in self.sequences if each not in running]:
            self.release(completion)

    def reset(self) -> None:
        self.sequences.clear()
        self._blocks.reset()
