"""Which replica a router picks."""

import pytest

from hexinfer import HexinferError
from hexinfer.server.router.prefixes import block_hashes
from hexinfer.server.router.upstreams import Pool
from hexinfer.server.settings import RouterSettings


def chat(*texts, owner="", **fields):
    messages = [{"role": "user", "content": text} for text in texts]
    return block_hashes({"messages": messages, **fields}, owner)


@pytest.fixture
def pool():
    pool = Pool("replica", ["a", "b"])
    pool.servers[1].seen.add(chat("rules " * 500, "first " * 50))
    return pool


@pytest.mark.parametrize(
    ("texts", "busy", "chosen"),
    [
        (("rules " * 500, "first " * 50, "a long result " * 9000), 8, "b"),
        (("rules " * 500, "first " * 50, "more"), 9, "a"),
        (("rules " * 500, "other " * 50), 1, "b"),
        (("rules " * 500, "other " * 50), 2, "a"),
        (("unlike " * 500,), 1, "a"),
    ],
)
def test_the_one_with_the_prefix_unless_it_is_overloaded(pool, texts, busy, chosen):
    pool.servers[1].busy = busy
    assert next(pool.candidates(chat(*texts))).url == chosen


def test_one_that_was_down_has_lost_its_cache(pool):
    pool.servers[1].mark("killed")
    pool.servers[1].mark(None)
    assert [each.url for each in pool.candidates(chat("rules " * 500))] == ["a", "b"]


def test_what_parts_caches_parts_prompts_and_a_clients_markers_do_not():
    text = "words " * 50
    assert chat([{"type": "text", "text": text, "cache_control": {"ttl": "1h"}}]) == chat(text)
    for other in ({"owner": "key"}, {"cache_salt": "salt"}, {"model": "lora"}):
        assert set(chat(text, **other)).isdisjoint(chat(text))


@pytest.mark.parametrize("names", ["", "prefill", "replicas decode", "replicas prefill decode"])
def test_a_router_has_replicas_or_both_roles(names):
    with pytest.raises(HexinferError, match="either --replicas, or both"):
        RouterSettings(**dict.fromkeys(names.split(), ("http://127.0.0.1:1",)))
