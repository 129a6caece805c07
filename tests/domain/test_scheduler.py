"""The scheduler and the block pool, against a simulated cache that remembers what was written."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer.domain import StepLimits
from hexinfer.domain.cache.block_pool import ROOT, BlockPool
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence
from hexinfer.domain.scheduling.whole_history import WholeHistory
from hexinfer.engine.requests.prompt_embeds import cache_keys


class World:
    """Each slot holds the whole prefix that its key was computed from."""

    def __init__(self, blocks, block_size, tokens, sequences, prefix_caching=True):
        self.limits = StepLimits(tokens=tokens, sequences=min(sequences, tokens))
        self.scheduler = Scheduler(blocks, block_size, self.limits, prefix_caching=prefix_caching)
        self.block_size = block_size
        self.slots = {}
        self.live = []
        self.tokens_run = 0
        self.plain = True

    def add(self, prompt, new_tokens, span=None, offered=False, **fields):
        room = self.scheduler.pool.total * self.block_size
        prompt = prompt[: room - 1]
        sequence = TokenSequence(list(prompt), min(room, len(prompt) + new_tokens), **fields)
        if span and span[0] + span[1] <= len(prompt) and span[1] <= self.limits.tokens:
            sequence.ranges = [(span[0], span[0] + span[1])]
            sequence.keys = cache_keys(prompt, None, sequence.ranges)
        elif offered:
            sequence.offered = len(prompt) - 1
        self.plain &= not sequence.ranges and not offered
        self.scheduler.add(sequence)
        self.live.append(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def slot(self, sequence, position):
        return sequence.blocks[position // self.block_size], position % self.block_size

    def seen(self, sequence, position):
        start, end = sequence.range_around(position + 1)
        if start == end and not any(first <= position for first, _ in sequence.ranges):
            return sequence.tokens[: position + 1]
        return position, sequence.ranges, sequence.tokens[:end]

    def fetch(self):
        """Every other transfer fails."""
        for sequence, first, end in self.scheduler.arrivals:
            if sequence in self.scheduler.parked:
                arrives = sum(sequence.tokens) % 2
                for position in range(first, end):
                    seen = self.seen(sequence, position)
                    self.slots[self.slot(sequence, position)] = seen if arrives else None
                self.scheduler.resume(sequence, end if arrives else None)
        self.scheduler.arrivals.clear()

    def step(self):
        self.fetch()
        chunks = self.scheduler.schedule()
        for chunk in chunks:
            assert chunk.sequence.range_around(chunk.end) == (chunk.end, chunk.end)
            assert chunk.start < chunk.end
        assert sum(end - start for _, start, end, *_ in chunks) <= self.limits.tokens
        assert len(chunks) <= self.limits.sequences
        if self.plain and self.live:
            assert self.live[0] in [chunk.sequence for chunk in chunks], "the oldest must advance"
        written = [(s, p) for s, start, end, *_ in chunks for p in range(start, end)]
        assert len({self.slot(s, p) for s, p in written}) == len(written)
        for sequence, position in written:
            self.slots[self.slot(sequence, position)] = self.seen(sequence, position)
        self.tokens_run += len(written)
        for sequence in self.scheduler.running:
            for position in range(sequence.computed):
                assert self.slots[self.slot(sequence, position)] == self.seen(sequence, position)
        for sequence in [chunk.sequence for chunk in chunks if chunk.samples]:
            sequence.in_flight -= 1
            sequence.tokens.append(sum(sequence.tokens) % 2)
            if len(sequence.tokens) == sequence.max_length:
                self.remove(sequence)
        self.check_references()

    def check_references(self):
        pool = self.scheduler.pool
        held = Counter(block for sequence in self.live for block in sequence.blocks)
        assert {b: pool.references(b) for b in range(pool.total) if pool.references(b)} == held
        assert pool.free == pool.total - len(held)

    def drain(self):
        for _ in range(sum(sequence.max_length + (not self.plain) * 9 for sequence in self.live)):
            self.step()
        assert not self.live
        assert self.scheduler.pool.free == self.scheduler.pool.total


# Two token values, so that prompts often share a prefix.
_ADD = st.tuples(st.lists(st.integers(0, 1), min_size=1, max_size=14), st.integers(1, 10))
_RANGE = st.none() | st.tuples(st.integers(0, 6), st.integers(2, 8))
_SPECIAL = st.builds(lambda add, *more: (*add, *more), _ADD, _RANGE, st.booleans())
_EVENTS = st.one_of(
    st.lists(st.one_of(add, add, st.just("step"), st.integers(0, 9)), max_size=40)
    for add in (_ADD, _SPECIAL)
)


@settings(max_examples=400)
@given(
    st.integers(2, 12),
    st.integers(1, 4),
    st.integers(1, 12),
    st.integers(1, 5),
    st.booleans(),
    _EVENTS,
)
def test_no_block_leaks_or_is_shared_wrongly_and_no_sequence_starves(
    blocks, block_size, tokens, sequences, prefix_caching, events
):
    world = World(blocks, block_size, tokens, sequences, prefix_caching)
    for event in events:
        if event == "step":
            world.step()
        elif isinstance(event, tuple):
            world.add(*event)
        elif world.live:
            world.remove(world.live[event % len(world.live)])
    world.drain()


def test_a_repeated_prompt_runs_only_its_last_block():
    world = World(blocks=8, block_size=4, tokens=64, sequences=4)
    world.add(range(12), 1)
    world.drain()
    again = world.add(range(12), 1)
    world.drain()
    assert (again.cache_hits, world.tokens_run) == (8, 12 + 4)


def test_prompts_in_one_step_share_their_prefix():
    world = World(blocks=8, block_size=4, tokens=64, sequences=4)
    for _ in range(3):
        world.add(range(9), 1)
    world.step()
    assert (world.live, world.tokens_run) == ([], 9 + 1 + 1)


def test_a_short_prompt_does_not_wait_for_a_long_one():
    world = World(blocks=64, block_size=4, tokens=16, sequences=4)
    long = world.add(range(200), 1)
    world.step()
    world.add([7] * 12, 3)
    for _ in range(4):
        world.step()
    assert world.live == [long]
    assert long.computed == 5 * 16 - 12 - 2


def test_answers_to_one_long_prompt_compute_it_once():
    world = World(blocks=64, block_size=4, tokens=16, sequences=4)
    for _ in range(3):
        world.add(range(101), 1)
    world.drain()
    assert world.tokens_run == 101 + 1 + 1


def test_a_request_of_many_prompts_takes_turns_with_the_next():
    world = World(blocks=64, block_size=4, tokens=8, sequences=4)
    world.plain = False
    many = [world.add([token] * 8, 1, group=world) for token in range(50)]
    world.step()
    world.add([99] * 8, 1)
    world.step()
    assert world.live == many[1:]


@settings(max_examples=200)
@given(
    st.integers(2, 12),
    st.integers(1, 12),
    st.integers(1, 5),
    st.lists(st.tuples(_ADD, st.integers(0, 2), st.booleans()), max_size=20),
)
def test_requests_that_take_turns_all_finish(blocks, tokens, sequences, events):
    world, groups = World(blocks, 4, tokens, sequences), [object() for _ in range(3)]
    world.plain = False
    for add, group, steps in events:
        world.add(*add, group=groups[group])
        if steps:
            world.step()
    world.drain()


def test_the_newest_sequence_is_preempted_and_keeps_its_place_in_the_queue():
    world = World(blocks=4, block_size=2, tokens=64, sequences=2)
    old, new, queued = (world.add([token] * 4, 4) for token in range(3))
    world.step()
    world.step()
    assert list(world.scheduler.running) == [old]
    assert list(world.scheduler.waiting) == [new, queued]
    world.drain()


def test_a_free_block_cannot_be_released_again():
    pool = BlockPool(2)
    block = pool.allocate()
    pool.release([block])
    with pytest.raises(AssertionError, match="already free"):
        pool.release([block])
    assert (pool.references(block), pool.free) == (0, 2)


def test_the_longest_unused_cached_block_is_evicted_first():
    pool = BlockPool(2)
    blocks = [pool.allocate(), pool.allocate()]
    for block in blocks:
        pool.publish(block, ROOT, (block,))
        pool.release([block])
    pool.share(blocks[:1])
    pool.release(blocks[:1])
    assert pool.allocate() == blocks[1]
    assert pool.find([(blocks[1],)]) == ([], ROOT)
    assert pool.find([(blocks[0],)])[0] == blocks[:1]


@pytest.mark.parametrize("long_rope", [False, True])
@pytest.mark.parametrize("keys", [(), (b"salt", 1, 2, 3, b"image", 5), tuple(range(100, 111))])
@pytest.mark.parametrize("length", [11, 516, 2071])
def test_a_sequence_names_its_blocks_alike_singly_and_in_turn(keys, long_rope, length):
    sequence = TokenSequence(list(range(length)), 4096, keys=keys, long_rope=long_rope)
    for size in (1, 4, 16):
        singly = [sequence.block_key(index, size) for index in range(length // size)]
        assert list(sequence.block_keys(size)) == singly


def test_a_lookup_that_misses_leaves_the_rest_of_a_long_prompt_unread():
    """It is repeated at each step for which the prompt waits behind another's prefill."""
    ends = []

    class Watched(list):
        def __getitem__(self, span):
            ends.append(span.stop)
            return super().__getitem__(span)

    allocator = WholeHistory(8192, 16)
    opening = TokenSequence(list(range(64)), 100)
    assert allocator.grow(opening)
    for index in range(4):
        allocator.publish(opening, index)
    hits, *_ = allocator.look_up(TokenSequence(Watched(range(100_000)), 100_001))
    assert hits == 4
    assert max(ends) < 5000
