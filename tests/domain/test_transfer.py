"""The transfer plan, followed cell by cell on caches that hold labels."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hexinfer import EngineOptions, HexinferError
from hexinfer.domain import Fields
from hexinfer.domain.cache.spec import CachePlane, CacheSpec
from hexinfer.domain.dtypes import DType, Layout
from hexinfer.domain.kv_transfer.pairing import Address, Hello, prompt_digest
from hexinfer.domain.kv_transfer.plan import Side, TransferPlan

HND, NHD = Layout.HND, Layout.NHD


def specs_of(*layers):
    return [
        CacheSpec(tuple(CachePlane(f"p{n}", h, 8, DType.UINT8) for n, h in enumerate(layer)))
        for layer in layers
    ]


def heads_held(total, size, rank):
    copies = [head for head in range(total) for _ in range(max(1, size // total))]
    share = len(copies) // size
    return copies[rank * share : (rank + 1) * share]


def labels(side, rank, heads, blocks, tokens):
    """{cell: (head, token)}, from the layouts' definitions."""
    held, size = heads_held(heads, side.size, rank), side.block_size
    found = {}
    for (place, head), token in itertools.product(enumerate(held), tokens):
        block, slot = blocks[token // size], token % size
        within = place * size + slot if side.layout is HND else slot * len(held) + place
        found[block * size * len(held) + within] = (head, token)
    return found


def cells(runs):
    return [row * runs.cells + cell for row in runs.rows for cell in range(runs.cells)]


SIDES = st.builds(
    Side,
    st.sampled_from((1, 2, 3, 4, 6, 12)),
    st.sampled_from(Layout),
    st.sampled_from((1, 4, 6, 16)),
)


@settings(max_examples=120)
@given(SIDES, SIDES, st.integers(0, 20), st.integers(1, 30), st.sampled_from((64, 1000, 1 << 20)))
def test_every_wanted_cell_arrives_once_and_no_other(prefill, decode, first, count, limit):
    layers = [[12, 1]]
    layers += [
        [n] for n in (2, 6) if all(n % s.size * (s.size % n) == 0 for s in (prefill, decode))
    ]
    plan = TransferPlan(specs_of(*layers), prefill, decode, limit)
    tokens = range(first, first + count)
    sent_from, sent_to = (random.Random(seed).sample(range(60), 50) for seed in (1, 2))
    arrived = {}
    for sender, receiver, pieces in plan.messages(tokens):
        for piece in pieces:
            source = labels(prefill, sender, piece.plane.heads, sent_from, piece.tokens)
            wire = [source[cell] for cell in cells(plan.runs(prefill, sender, piece, sent_from))]
            assert len(wire) * 8 == piece.nbytes
            places = cells(plan.runs(decode, receiver, piece, sent_to))
            key = (receiver, piece.layer, piece.plane.name)
            arrived.setdefault(key, []).extend(zip(places, wire, strict=True))
    for receiver, (layer, spec) in itertools.product(range(decode.size), enumerate(plan.specs)):
        for plane in spec.planes:
            wanted = labels(decode, receiver, plane.heads, sent_to, tokens)
            assert sorted(arrived[receiver, layer, plane.name]) == sorted(wanted.items())


def test_each_rank_follows_the_order_of_the_whole_plan():
    plan = TransferPlan(specs_of([6, 1], [6]), Side(2, HND, 16), Side(3, NHD, 4), 256)
    whole = plan.messages(range(4, 45))
    for rank in range(2):
        assert plan.messages(range(4, 45), sender=rank) == [m for m in whole if m.sender == rank]
    for rank in range(3):
        mine = [message for message in whole if message.receiver == rank]
        assert plan.messages(range(4, 45), receiver=rank) == mine


def test_ranks_with_copies_of_a_head_share_the_sending():
    plan = TransferPlan(specs_of([1]), Side(4, HND, 16), Side(4, HND, 16))
    assert [message[:2] for message in plan.messages(range(16))] == [(n, n) for n in range(4)]


@pytest.mark.parametrize(("size", "run"), [(1, 4 * 16), (2, 16)])
def test_hnd_sends_whole_blocks_or_whole_heads_of_them(size, run):
    plan = TransferPlan(specs_of([4]), Side(1, HND, 16), Side(size, HND, 16))
    [piece] = plan.messages(range(32), receiver=0)[0].pieces
    assert plan.runs(plan.prefill, 0, piece, [5, 2]).cells == run
    assert plan.runs(plan.decode, 0, piece, [7, 3]) == (4 * 16 // size, [7, 3])


@pytest.mark.parametrize(
    ("plane_kib", "message_kib"),
    [(256, [2048, 512]), (512, [512] * 10), (10 << 10, [8 << 10, 2 << 10] * 10)],
)
def test_messages_have_the_sizes_of_the_wire_format(plane_kib, message_kib):
    plan = TransferPlan(specs_of([4] * 10), Side(1, HND, 16), Side(1, HND, 16))
    messages = plan.messages(range((plane_kib << 10) // (4 * 8)))
    assert [message.nbytes >> 10 for message in messages] == message_kib


def test_a_size_that_cannot_hold_the_heads_is_refused():
    with pytest.raises(HexinferError, match="2 ranks cannot share 3 KV heads"):
        TransferPlan(specs_of([3]), Side(2, HND, 16), Side(1, HND, 16)).messages(range(4))


HELLO = Hello("a" * 32, Side(2, HND, 16), {"weights": "1"})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 1}, "wire format is version 1, and ours is 2"),
        ({"engine_id": "../x"}, "engine_id must be 32 hexadecimal digits"),
        ({"side": {"size": 10**9, "layout": "HND", "block_size": 16}}, "size must be"),
        ({"side": {"size": 1, "layout": "DNH", "block_size": 16}}, "layout must be"),
        ({"side": {"size": 1, "layout": "HND", "block_size": 0}}, "block_size must be"),
        ({"facts": {"weights": [1]}}, "weights must be a string"),
    ],
)
def test_a_hello_is_checked(change, cause):
    assert Hello.read(Fields(HELLO.as_json(), "hello")) == HELLO
    with pytest.raises(HexinferError, match=cause):
        Hello.read(Fields(HELLO.as_json() | change, "hello"))


def test_prompts_that_differ_have_different_digests():
    prompts = [(1, 2), (2, 1), (1, 2, 0), (1, b"\2" + bytes(7)), (1, b"a", b"b"), (1, b"ab")]
    assert len(set(map(prompt_digest, prompts))) == len(prompts)


def test_addresses_are_read_in_three_forms():
    peers = EngineOptions(kv_role="decode", kv_peers=["a.b", "a.b:1", "[::1]:2", "a.b:1"]).kv_peers
    assert peers == ("a.b:14579", "a.b:1", "[::1]:2")
    assert Address.parse("peer", "[::1]:2") == ("::1", 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_role": "decode"}, "needs --kv-peers"),
        ({"kv_peers": "a:1"}, "needs --kv-role"),
        ({"kv_secret": "a"}, "--kv-secret needs --kv-role"),
        ({"kv_role": "prefill", "kv_secret": " "}, "not empty"),
        ({"kv_role": "prefill", "kv_secret": 1234}, r"^\D*$"),
        ({"kv_role": "decode", "kv_peers": "http://a:1"}, "must be HOST"),
        ({"kv_role": "decode", "kv_peers": "a:70000"}, "from 1 to 65535"),
        ({"kv_role": "decode", "kv_peers": "a", "kv_port": 1}, "only for --kv-role prefill"),
        ({"kv_role": "both"}, "one of prefill, decode"),
    ],
)
def test_options_that_make_no_pair_are_refused(options, cause):
    with pytest.raises(HexinferError, match=cause):
        EngineOptions(**options)
