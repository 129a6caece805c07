"""The scheduler against a simulated cache, which remembers what each block holds."""

import random
from collections import Counter

import attrs

from hexinfer.domain import CachePlane, CacheSpec, DType, StepLimits
from hexinfer.domain.cache.groups import SlotLayout, group_layers
from hexinfer.domain.kv_transfer.plan import sent_tokens
from hexinfer.domain.scheduling.scheduler import Scheduler
from hexinfer.domain.scheduling.sequence import TokenSequence
from hexinfer.engine.requests.prompt_embeds import cache_keys

SPEC = CacheSpec((CachePlane("key", 1, 1, DType.FLOAT32),))


class World:
    """A slot holds the group that wrote it, and the whole prefix that its key came from.

    With `state`, a sequence also has a recurrent state of so many blocks: the tokens it has read.
    """

    def __init__(
        self, windows, block_size, context, tokens, *, step=None, extra=0, state=0, **options
    ):
        self.cache = group_layers(
            [SPEC] * len(windows),
            windows,
            block_size=block_size,
            context=context,
            step=step or tokens,
        )
        if state:
            self.cache = attrs.evolve(self.cache, slot=SlotLayout((), state, ()))
        self.state, self.states = state, {}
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
            self.states.pop(slot[0], None)
            self.slots[slot] = tokens and (group, tokens[: position + 1])

    def check(self, table, group, positions, tokens):
        for position in positions:
            slot = (table[position // self.size], position % self.size)
            assert self.slots[slot] == (group, tokens[: position + 1])

    def store_state(self, blocks, tokens):
        for entry, block in enumerate(blocks):
            self.states[block] = (entry, tokens)
            self.slots.update(((block, offset), None) for offset in range(self.size))

    def check_state(self, blocks, tokens):
        assert [self.states[block] for block in blocks] == [
            (at, tokens) for at in range(self.state)
        ]

    def run_states(self, chunks):
        read, written = [], []
        for sequence, start, end, _, draft in chunks:
            state, tokens = sequence.state, [*sequence.tokens, *draft]
            assert bool(state.source) == bool(start)
            if state.source:
                self.check_state(state.source.blocks, tokens[:start])
            targets = [(end - len(draft), state.slot), *state.snapshots, *state.drafts]
            assert len(dict(targets)) == len(targets) and all(
                start < at <= end for at, _ in targets
            )
            read += state.borrowed.blocks if state.borrowed else ()
            written += [(slot.blocks, tokens[:at]) for at, slot in targets]
        blocks = [block for slot, _ in written for block in slot]
        assert len(set(blocks)) == len(blocks) and not set(blocks) & set(read)
        for slot, tokens in written:
            self.store_state(slot, tokens)

    def split(self, blocks):
        """A loan's paged blocks, and those of its state."""
        return blocks[: len(blocks) - self.state], blocks[len(blocks) - self.state :]

    def fetch(self):
        for sequence, first, end in self.scheduler.arrivals:
            if sequence in self.scheduler.parked:
                number, blocks = self.scheduler.hold(sequence, len(sequence.tokens))
                arrives, (blocks, slot) = self.random.random() < 0.7, self.split(blocks)
                self.store_state(slot, arrives and sequence.tokens[:end])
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
        blocks, slot = self.split(blocks)
        if tokens:
            self.check_state(slot, tokens)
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
            if self.state and not group:
                self.run_states(chunks)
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
        for state in filter(None, (sequence.state for sequence in self.live)):
            passing = [slot for _, slot in state.snapshots + state.drafts]
            for slot in filter(None, (state.slot, state.source, state.export, *passing)):
                used.update(slot.blocks)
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

    def ask(self, prompt, new_tokens=1, **fields):
        sequence = self.add(prompt, new_tokens, **fields)
        self.drain()
        return sequence


def random_world(pick, windows, state=0):
    tokens = pick.randint(1, 16)
    world = World(
        windows,
        block_size=pick.randint(1, 5),
        context=pick.randint(20, 70),
        tokens=tokens,
        step=pick.choice((tokens, pick.randint(1, tokens))),
        extra=pick.choice((0, 1, 7, 40, 200)),
        state=state,
        prefix_caching=pick.random() < 0.8,
    )
    world.random = pick
    return world


def random_request(world, pick, texts):
    """Part of an earlier text, and then some more."""
    start = pick.choice(texts)[: pick.choice((0, pick.randrange(70), 70))]
    prompt = (start + pick.choices((0, 1), k=pick.randint(1, 40)))[: world.context - 1]
    fields = pick.choice(({}, {}, {"offered": len(prompt) - 1}, {"exported": len(prompt) - 1}))
    if "exported" in fields and world.blocks < world.cache.blocks_for(world.context) + world.state:
        fields = {}  # a prefill engine's plan has a second slot
    if world.cache.step == world.limits.tokens > 1 and len(prompt) > 20 and pick.random() < 0.2:
        first = pick.randrange(len(prompt) - 16)
        fields = {"ranges": [(first, first + pick.randint(2, world.limits.tokens))]}
        fields["keys"] = cache_keys(prompt, None, fields["ranges"])
    for _ in range(pick.choice((1, 1, 3))):
        texts.append(world.add(prompt, pick.randint(1, 30), **fields).tokens)


def run_random_events(world, pick):
    texts = [[]]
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
    # Once other data has taken every block, nothing is left of what was cached.
    pool, kinds = world.scheduler.pool, world.cache.kinds
    narrowest = min(range(len(kinds)), key=lambda kind: len(kinds[kind].groups))
    blocks = [block for _ in range(pool.total) for block in pool.allocate(narrowest).blocks]
    assert (sorted(blocks), pool.prefixes) == (list(range(pool.total)), 0)


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)
