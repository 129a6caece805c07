"""Blocks lent to a transfer are neither leaked nor reused, whatever happens to their request."""

from concurrent.futures import Future

import attrs
import pytest

from hexinfer import EngineOptions, SamplingParams
from hexinfer.wiring import build_engine
from support.logits import LogitHook
from support.models import random_prompt

GREEDY = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


class Fetch(Future):
    wanted = None

    def start(self, blocks, first, end):
        self.wanted = (len(blocks), first, end)
        return self

    def decline(self):
        self.wanted = "nothing"


class Fuse(LogitHook):
    blown = False

    def visit(self, logits):
        if self.blown:
            raise RuntimeError("blown")


@pytest.fixture
def fuse():
    return Fuse()


@pytest.fixture
def engine(tiny_model, fuse):
    return build_engine(tiny_model, EngineOptions(block_size=4), adapters=[fuse])


def add(engine, length, params=GREEDY, **hooks):
    return engine.add(attrs.evolve(engine.prepare(random_prompt(length, length), params), **hooks))


def tokens(engine, steps=8):
    return [token for _ in range(steps) for delta in engine.step() for token in delta.token_ids]


def test_others_decode_while_one_fetches_and_a_failed_fetch_is_computed(engine):
    add(engine, 10, GREEDY.replace(n=2), fetch=(fetch := Fetch()))
    add(engine, 5)
    assert len(tokens(engine)) == 3
    assert (fetch.wanted, engine.stats().waiting) == ((3, 0, 9), 2)
    fetch.set_exception(OSError())
    found = tokens(engine)
    add(engine, 10, GREEDY.replace(n=2))
    assert found == tokens(engine)
    assert engine.stats().used_blocks == 0


def test_only_what_the_cache_lacks_is_fetched(engine):
    for length, wanted in ((10, (3, 8, 9)), (9, "nothing")):
        add(engine, length)
        tokens(engine)
        add(engine, length, fetch=(fetch := Fetch()))
        engine.step()
        assert fetch.wanted == wanted


def test_an_abort_leaves_the_blocks_to_the_fetch_until_it_ends(engine):
    request_id = add(engine, 10, fetch=(fetch := Fetch()))
    engine.step()
    engine.abort(request_id)
    assert engine.stats().used_blocks == 3
    fetch.set_result(None)
    assert (engine.stats().used_blocks, tokens(engine)) == (0, [])


def test_a_fetch_aborted_in_the_queue_is_declined(engine):
    engine.abort(add(engine, 10, fetch=(fetch := Fetch())))
    assert fetch.wanted == "nothing"


def test_exported_blocks_outlive_their_request_and_a_failed_step(engine, fuse):
    exports = []
    add(engine, 10, export=lambda *lent: exports.append(lent))
    tokens(engine)
    add(engine, 7)
    fuse.blown = True
    with pytest.raises(RuntimeError, match="blown"):
        engine.step()
    [(blocks, release)] = exports
    assert engine.stats().used_blocks == len(blocks) == 3
    release()
    release()
    assert engine.stats().used_blocks == 0
