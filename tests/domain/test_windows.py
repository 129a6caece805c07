"""The scheduler on models with windows, against a simulated cache that remembers what it holds."""

import random
from collections import Counter

import pytest

from hexinfer.domain import CachePlane, CacheSpec, DType, StepLimits
from hexinfer.domain.cache.groups import group_layers
from hexinfer.domain.kv_transfer.plan import sent_tokens
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence
from hexinfer.engine.requests.prompt_embeds import cache_keys

SPEC = CacheSpec((CachePlane("key", 1, 1, DType.FLOAT32),))
FIVE_TO_ONE = [16] * 5 + [None]


class World:
    """A slot holds the group that wrote it, and the whole prefix that its key came from."""

    def __init__(self, windows, block_size, context, tokens, *, step=None, extra=0, **options):
        self.cache = group_layers(
            [SPEC] * len(windows),
            windows,
            block_size=block_size,
            context=context,
            step=step or tokens,
        )
        self.windows = [windows[group[0]] for group in self.cache.groups]
        self.size, self.context = block_size, context
        self.limits = StepLimits(tokens=tokens, sequences=min(4, tokens))
        self.blocks = self.cache.blocks_for(context) + extra
        self.scheduler = Scheduler(
            self.blocks, block_size, self.limits, groups=self.cache, **options
        )
        self.slots, self.live, self.loans, self.tokens_run = {}, [], [], 0
        self.random = random.Random(0)

    def add(self, prompt, new_tokens=1, **fields):
        room = min(self.context, len(prompt) + new_tokens)
        self.live.append(TokenSequence(list(prompt), room, **fields))
        self.scheduler.add(self.live[-1])
        return self.live[-1]

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        self.live.remove(sequence)

    def table(self, sequence, group):
        rows = [t.blocks[at :: t.width] for t in sequence.tables for at in range(t.width)]
        return rows[group]

    def store(self, table, group, positions, tokens):
        for position in positions:
            slot = (table[position // self.size], position % self.size)
            assert slot[0] < self.blocks, "nothing writes to the blank block"
            self.slots[slot] = tokens and (group, tokens[: position + 1])

    def check(self, table, group, positions, tokens):
        for position in positions:
            slot = (table[position // self.size], position % self.size)
            assert self.slots[slot] == (group, tokens[: position + 1])

    def fetch(self):
        for sequence, first, end in self.scheduler.arrivals:
            if sequence in self.scheduler.parked:
                number, blocks = self.scheduler.hold(sequence, len(sequence.tokens))
                arrives = self.random.random() < 0.7
                for group, sent in enumerate(sent_tokens(range(first, end), self.windows)):
                    table = blocks[group :: len(self.windows)]
                    self.store(table, group, sent, arrives and sequence.tokens)
                self.scheduler.drop_hold(number)
                self.scheduler.resume(sequence, end if arrives else None)
        self.scheduler.arrivals.clear()

    def export(self, sequence):
        loan = self.scheduler.hold(sequence, sequence.exported + 1)
        self.loans.append((loan, sequence.tokens[: sequence.exported]))
        sequence.exported = None

    def send(self):
        (number, blocks), tokens = self.loans.pop(0)
        for group, sent in enumerate(sent_tokens(range(len(tokens)), self.windows)):
            self.check(blocks[group :: len(self.windows)], group, sent, tokens)
        self.scheduler.drop_hold(number)

    def step(self, drafting=False):
        self.fetch()
        chunks = self.scheduler.schedule()
        room = self.limits.tokens - sum(chunk.end - chunk.start for chunk in chunks)
        assert room >= 0
        for index, chunk in enumerate(chunks):
            most = min(room, self.cache.step - 1, chunk.sequence.max_length - chunk.end - 1)
            if drafting and chunk.samples and chunk.sequence.exported is None and most > 0:
                draft = self.random.choices((0, 1), k=self.random.randint(1, most))
                chunks[index] = self.scheduler.with_draft(chunk, draft)
                room -= len(chunks[index].draft)
        for group, window in enumerate(self.windows):  # a layer stores all, and then attends
            for sequence, start, end, _, draft in chunks:
                tokens = [*sequence.tokens, *draft]
                self.store(self.table(sequence, group), group, range(start, end), tokens)
            for sequence, start, end, _, draft in chunks:
                seen = range(max(0, start + 1 - (window or end)), end)
                self.check(self.table(sequence, group), group, seen, [*sequence.tokens, *draft])
        self.tokens_run += sum(chunk.end - chunk.start for chunk in chunks)
        for chunk in chunks:
            assert chunk.start < chunk.end
            assert chunk.sequence.range_around(chunk.end) == (chunk.end, chunk.end)
            if chunk.samples:
                self.sample(chunk.sequence, chunk.draft)
        self.check_pool()

    def sample(self, sequence, draft):
        if sequence.exported is not None:
            self.export(sequence)
        sequence.in_flight -= 1
        sequence.tokens.append(sum(sequence.tokens[-3:]) % 2)
        for guess in draft:
            if guess != sequence.tokens[-1]:
                break
            sequence.computed += 1
            sequence.tokens.append(sum(sequence.tokens[-3:]) % 2)
        if len(sequence.tokens) == sequence.max_length:
            self.remove(sequence)

    def check_pool(self):
        tables = [each for sequence in self.live for each in sequence.tables]
        for each in tables:
            blank = [self.blocks] * (each.first * each.width)
            assert list(each.blocks) == blank + [b for held in each.held for b in held.blocks]
        used = {block for each in tables for block in each.blocks}
        used |= {block for (_, blocks), _ in self.loans for block in blocks}
        assert self.scheduler.pool.free == self.blocks - len(used - {self.blocks})
        if not self.loans:
            holders = Counter(bundle for each in tables for bundle in each.held)
            assert all(bundle.references == count for bundle, count in holders.items())

    def drain(self):
        while self.loans:
            self.send()
        for _ in range(sum(sequence.max_length + 9 for sequence in self.live)):
            if self.live:
                self.step()
            while self.loans:
                self.send()
        assert not self.live, "none may starve"
        assert self.scheduler.pool.free == self.blocks

    def ask(self, prompt, new_tokens=1):
        sequence = self.add(prompt, new_tokens)
        self.drain()
        return sequence


def random_world(pick):
    windows = pick.choice(([5], [1, None], [4, 4, None], [3, 9, 9, None, None], [7] * 5 + [None]))
    tokens = pick.randint(1, 16)
    world = World(
        windows,
        block_size=pick.randint(1, 5),
        context=pick.randint(20, 70),
        tokens=tokens,
        step=pick.choice((tokens, pick.randint(1, tokens))),
        extra=pick.choice((0, 1, 7, 40, 200)),
        prefix_caching=pick.random() < 0.8,
    )
    world.random = pick
    return world


def random_request(world, pick, texts):
    """Part of an earlier text, and then some more."""
    start = pick.choice(texts)[: pick.choice((0, pick.randrange(70), 70))]
    prompt = (start + pick.choices((0, 1), k=pick.randint(1, 40)))[: world.context - 1]
    fields = pick.choice(({}, {}, {"offered": len(prompt) - 1}, {"exported": len(prompt) - 1}))
    if world.cache.step == world.limits.tokens > 1 and len(prompt) > 20 and pick.random() < 0.2:
        first = pick.randrange(len(prompt) - 16)
        fields = {"ranges": [(first, first + pick.randint(2, world.limits.tokens))]}
        fields["keys"] = cache_keys(prompt, None, fields["ranges"])
    for _ in range(pick.choice((1, 1, 3))):
        texts.append(world.add(prompt, pick.randint(1, 30), **fields).tokens)


@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50, 100)], ids=str)
def test_no_window_loses_a_key_no_block_leaks_and_no_sequence_starves(seeds):
    hits = preemptions = 0
    for seed in seeds:
        pick = random.Random(seed)
        world, texts = random_world(pick), [[]]
        for event in pick.choices(range(100), k=80):
            if event < 10:
                random_request(world, pick, texts)
            elif event < 12 and world.live:
                world.remove(pick.choice(world.live))
            elif event < 20 and world.loans:
                world.send()
            elif event == 20:
                world.scheduler.reset()
                world.live.clear()
            else:
                world.step(drafting=event < 50)
        world.drain()
        pool = world.scheduler.pool
        hits += world.scheduler.prefix_hits
        preemptions += world.scheduler.preemptions
        # Once other data has taken every block, nothing is left of what was cached.
        narrowest = min(
            range(len(world.cache.kinds)), key=lambda k: len(world.cache.kinds[k].groups)
        )
        blocks = [b for _ in range(pool.total) for b in pool.allocate(narrowest).blocks]
        assert (sorted(blocks), pool.prefixes) == (list(range(pool.total)), 0)
    assert hits > 1000 and preemptions > 20


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def roomy(extra, windows=FIVE_TO_ONE, tokens=16, step=None):
    """It has the blocks for one context, and `extra` more."""
    return World(windows, block_size=4, context=512, tokens=tokens, step=step, extra=extra)


@pytest.fixture(params=[FIVE_TO_ONE, [16]], ids=["five windows to one global", "windows alone"])
def tight(request):
    return roomy(0, request.param)


def test_a_next_turn_goes_on_from_the_answers_end(tight):
    first = tight.ask(text(375, 0), 50)
    assert tight.ask(first.tokens + text(8, 1)).cache_hits == 424


def test_another_question_about_a_document_goes_on_from_the_documents_end(tight):
    document = text(475, 0)
    tight.ask(document + text(10, 1), 5)
    for seed in (2, 3):
        assert tight.ask(document + text(10, seed), 5).cache_hits == 472


def test_answers_to_one_long_prompt_compute_it_once(tight):
    for _ in range(3):
        tight.add(text(401, 0))
    tight.drain()
    assert tight.tokens_run == 401 + 1 + 1


def test_a_turn_that_drops_a_long_answer_goes_on_from_the_prompts_end():
    world, prompt = roomy(40), text(125, 0)
    world.ask(prompt, 250)
    assert world.ask(prompt + text(8, 1)).cache_hits == 124


def test_a_question_longer_than_the_window_goes_on_from_an_earlier_resume_point():
    world, document = roomy(25), text(440, 0)
    world.ask(document + text(60, 1))
    assert world.ask(document + text(60, 2)).cache_hits == (499 - 4 * 16) // 4 * 4


def test_what_one_prompt_passes_does_not_push_out_anothers_resume_points():
    world = roomy(220)
    first = world.ask(text(250, 0), 3)
    world.ask(text(500, 1))  # its windows pass 600 blocks, and the pool has 418
    assert world.ask(first.tokens + text(8, 2)).cache_hits == 252


def test_the_place_where_two_prompts_parted_is_kept_for_a_third():
    world = roomy(100)
    hits = [world.ask(text(80, 0) + text(375, seed)).cache_hits for seed in (1, 2, 3, 4)]
    assert hits == [0, 0, 80, 80]


@pytest.mark.parametrize(("extra", "chunk"), [(0, 16 + 16 + 8 + 2 * 4), (300, 128)])
def test_a_chunk_is_longer_than_the_assured_one_only_where_blocks_are_free(extra, chunk):
    world = roomy(extra, tokens=128, step=8)
    sequence = world.add(text(511, 0))
    world.step()
    assert sequence.computed == chunk
    world.drain()
