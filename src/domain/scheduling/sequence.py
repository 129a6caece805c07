"""A sequence, as the scheduler sees it."""

import bisect
from array import array
from collections.abc import Collection, Hashable, Iterator, Sequence
from itertools import chain, islice

import attrs

from ..cache.block_pool import ROOT
from ..cache.bundle_pool import Bundle, Prefix
from ..cache.keys import BlockKey, CacheKey, block_key, block_keys

# A lookup stops at its first miss, and a digest slows the packing of only this many blocks.
_BLOCKS_AT_ONCE = 128


@attrs.define(eq=False)
class KindTables:
    """A sequence's block tables for the groups of one kind of layer."""

    width: int
    """The number of groups."""
    blocks: "array[int]"
    """Entry by entry, each group's block. Entries before `first` name the blank block."""
    first: int
    held: list[Bundle]
    """From `first` on."""
    whole_from: int = 0
    """A fetch left the entries before this one partly unwritten."""

    @property
    def end(self) -> int:
        return self.first + len(self.held)

    def append(self, bundle: Bundle) -> None:
        self.held.append(bundle)
        self.blocks.extend(bundle.blocks)


@attrs.define(eq=False, kw_only=True)
class StateSlots:
    """Where a sequence's recurrent state is, and where the step that is scheduled leaves it."""

    slot: Bundle
    """Its own. It takes the state after a chunk's last token that is not a draft."""
    source: Bundle | None
    """What the chunk starts from: `slot`, a snapshot, or with None zeros."""
    snapshots: list[tuple[int, Bundle]] = attrs.Factory(list)
    """Each takes the state of the tokens before its position."""
    drafts: list[tuple[int, Bundle]] = attrs.Factory(list)
    """The same, for the end of each draft token."""
    trailing: list[tuple[int, Bundle]] = attrs.Factory(list)
    """Its latest snapshots, which follow the answer as it grows. It does not hold them."""
    points: Collection[int] = ()
    """The block boundaries where later prompts are likely to go on."""
    waypoints: Collection[int] = ()
    parting: int = 0
    """Where its prompt leaves a cached one, if no snapshot was there."""
    export: Bundle | None = None
    """For the state that another engine will take."""
    fetched: int = 0
    """The tokens whose state another engine is to put in `slot`."""

    @property
    def borrowed(self) -> Bundle | None:
        return None if self.source is self.slot else self.source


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
    """Its block table, if the model has no windows and no state."""
    tables: list[KindTables] = attrs.Factory(list)
    """Or else those of each kind of layer."""
    grown: tuple[int, int] | None = None
    """The last block boundary and the length in blocks, as `tables` were last fitted to them."""
    published: int = 0
    prefix: int = ROOT
    prefixes: list[Prefix] = attrs.Factory(list)
    """With `tables`: what each published block ends."""
    resume_points: Sequence[int] = ()
    message_ends: Sequence[int] = ()
    """Where each message of its prompt ends."""
    state: StateSlots | None = None
    cache_hits: int | None = None
    """Tokens that the prefix cache supplied when it was first admitted."""
    keys: Sequence[CacheKey] = ()
    """What the prefix cache knows the first tokens by, where their ids do not say it all."""
    ranges: Sequence[tuple[int, int]] = ()
    """Runs of tokens that attend to each other, in order. No step ends inside one."""
    offered: int | None = None
    """Tokens that another engine can supply, until it is admitted."""
    exported: int | None = None
    """Tokens that another engine will take, until they are lent to it."""
    paused: bool = False
    """The host is still working on its last token, so it sits out."""
    long_rope: bool = False
    """Its keys in the cache are rotated for a sequence that is past `long_rope_after`."""
    group: object = attrs.Factory(object)
    """The same for all the sequences of one request."""
    lora: Hashable = None
    """Its LoRA adapter, if it has one."""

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

    def block_key(self, index: int, block_size: int) -> BlockKey:
        """What the prefix cache knows a full block by."""
        keys = self._cache_keys(index * block_size, (index + 1) * block_size)
        return block_key((b"long rope", *keys) if self.long_rope and not index else keys)

    def block_keys(self, block_size: int) -> Iterator[BlockKey]:
        """`block_key` of each full block in turn, in a fraction of the time."""
        span, length = _BLOCKS_AT_ONCE * block_size, len(self.tokens)
        # The first apart, as a salt is a digest.
        first = [self.block_key(0, block_size)] if length >= block_size else []
        later = (
            block_keys(self._cache_keys(start, start + span), block_size)
            for start in range(block_size, length, span)
        )
        return chain(first, chain.from_iterable(later))

    def reusable_blocks(self, block_size: int) -> int:
        # The last token always runs: its logits are not in the cache.
        return (len(self.tokens) - 1 if self.reusable is None else self.reusable) // block_size

    def reusable_keys(self, block_size: int) -> Iterator[BlockKey]:
        return islice(self.block_keys(block_size), self.reusable_blocks(block_size))

    def _cache_keys(self, start: int, end: int) -> Sequence[CacheKey]:
        keys = self.keys[start:end]
        later = self.tokens[start + len(keys) : end]
        return [*keys, *later] if later else keys
