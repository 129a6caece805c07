"""The connector over each real transport, with no model."""

import itertools
import socket
import threading
from pathlib import Path

import pytest
import torch

from hexinfer import HexinferError
from hexinfer.adapters.distributed.kv_transfer import link, over_gloo, staging
from hexinfer.adapters.distributed.kv_transfer.leases import Held, Leases
from hexinfer.adapters.distributed.kv_transfer.transport import Group
from hexinfer.domain.cache.spec import CachePlane, CacheSpec
from hexinfer.domain.dtypes import DType, Layout
from hexinfer.domain.kv_transfer.pairing import Address
from hexinfer.domain.kv_transfer.plan import Side
from hexinfer.ports.connector import TransferName
from support.bare_caches import check_random_bytes_arrive, decoding, paired, prefilling
from support.server import reserved_port, wait_until

HND, NHD = Layout.HND, Layout.NHD
ONE = Side(1, HND, 16)
SMALL = [CacheSpec((CachePlane("key", 4, 1, DType.FLOAT32),))]
# Dense with scales, packed slots of an odd width, and a latent with an indexer.
MIXED = [
    CacheSpec((CachePlane("key", 6, 8, DType.INT8), CachePlane("key_scale", 6, 1, DType.FLOAT32))),
    CacheSpec((CachePlane("slot", 6, 51, DType.UINT8),)),
    CacheSpec((CachePlane("kv", 1, 40, DType.BFLOAT16), CachePlane("at", 1, 8, DType.FP8_E4M3))),
]


@pytest.mark.parametrize(("sent", "received"), list(itertools.product(Layout, Layout)))
def test_four_heads_go_from_one_rank_to_two(sent, received, transport):
    with paired(SMALL, Side(1, sent, 16), Side(2, received, 16), **transport) as (prefill, decode):
        values = 16 * torch.arange(4.0)[None, :] + torch.arange(16.0)[:, None]
        prefill.planes[0][0]["key"][3, :, :, 0] = values
        name, _ = prefill.hold(16, [3])
        decode.pull(prefill, name, range(16), [5]).result(60)
        first, second = (planes[0]["key"][5, :, :, 0].T.flatten() for planes in decode.planes)
        assert (first.tolist(), second.tolist()) == (list(range(32)), list(range(32, 64)))


@pytest.mark.parametrize("as_device", [False, True])
@pytest.mark.parametrize(
    ("sender", "receiver"),
    [(Side(2, HND, 16), Side(3, NHD, 12)), (Side(3, NHD, 8), Side(1, HND, 32))],
)
def test_any_planes_cross_sizes_and_block_sizes(
    sender, receiver, as_device, monkeypatch, transport
):
    if as_device:
        monkeypatch.setattr(over_gloo, "open_staging", staging.DeviceStaging)
    with paired(MIXED, sender, receiver, **transport) as pair:
        check_random_bytes_arrive(
            MIXED, *pair, range(13, 59), [7, 0, 3, 4, 1, 6, 5, 2], [6, 2, 3, 0, 7]
        )


@pytest.mark.parametrize("sent_to", [[1, 2, 3, 4, 5, 6], [6, 1, 4, 2, 0, 7]])
def test_many_large_messages_arrive_in_place_or_staged(sent_to, transport):
    wide = [CacheSpec((CachePlane("key", 4, 4096, DType.FLOAT32),))] * 2
    with paired(wide, ONE, ONE, **transport) as pair:
        check_random_bytes_arrive(wide, *pair, range(90), [0, 1, 5, 3, 6, 7], sent_to)


def test_a_transfer_of_another_prompt_or_none_fails_and_the_pair_goes_on(transport):
    with paired(SMALL, ONE, ONE, **transport) as (prefill, decode):
        prefill.planes[0][0]["key"].fill_(1)
        name, released = prefill.hold(16, [0], digest="another")
        for cause in ("holds another prompt", "not held"):
            with pytest.raises(ConnectionError, match=cause):
                decode.pull(prefill, name, range(16), [0]).result(60)
        with pytest.raises(ConnectionError, match="not paired"):
            decode.connector.pull("f" * 32, name, "same", range(16), [0]).result(0)
        assert released.is_set() and not decode.planes[0][0]["key"].any()
        check_random_bytes_arrive(SMALL, prefill, decode, range(16), [1], [2])
        stats = decode.connector.stats()
        assert (stats.transfers, stats.tokens, stats.bytes, stats.failures) == (1, 16, 256, 3)


def test_a_pull_past_the_prompt_ends_the_pairing_and_it_is_made_again(caplog, transport):
    with paired(SMALL, Side(2, HND, 16), Side(2, HND, 16), **transport) as (prefill, decode):
        name, released = prefill.hold(10, [0])
        with pytest.raises(ConnectionError):
            decode.pull(prefill, name, range(16), [0]).result(60)
        assert released.wait(60)
        wait_until(lambda: "Paired with" in caplog.text)
        assert "end must be a whole number from 1 to 10" in caplog.text
        decode.wait_for_peers()
        check_random_bytes_arrive(SMALL, prefill, decode, range(16), [1], [2])


def test_a_failed_pull_ends_only_once_every_rank_has_stopped_writing(monkeypatch, transport):
    entered, go_on, move = threading.Event(), threading.Event(), link.Link.move

    def stalling(self, tokens, blocks):
        if self._rank.number == 1:
            entered.set()
            go_on.wait()
        elif self._rank.sends:
            raise ConnectionError("Cut.")
        move(self, tokens, blocks)

    monkeypatch.setattr(link.Link, "move", stalling)
    with paired(SMALL, ONE, Side(2, HND, 16), **transport) as (prefill, decode):
        name, released = prefill.hold(16, [0])
        pull = decode.pull(prefill, name, range(16), [0])
        try:
            assert entered.wait(60) and released.wait(60)
            with pytest.raises(TimeoutError):
                pull.result(0.3)
        finally:
            go_on.set()
        assert isinstance(pull.exception(60), ConnectionError)


def test_a_sender_that_freezes_is_timed_out_and_writes_nothing_later(monkeypatch, transport):
    go_on, move = threading.Event(), link.Link.move
    start = Group.start

    def impatient(group, data, other, tag, *, send):
        wait = start(group, data, other, tag, send=send)
        return lambda seconds: wait(0.2 if tag else seconds)

    monkeypatch.setattr(
        link.Link, "move", lambda self, *job: (self._rank.sends and go_on.wait(), move(self, *job))
    )
    with paired(SMALL, ONE, ONE, **transport) as (prefill, decode):
        prefill.planes[0][0]["key"].fill_(1)
        monkeypatch.setattr(Group, "start", impatient)
        name, released = prefill.hold(16, [0])
        error = decode.pull(prefill, name, range(16), [0]).exception(60)
        go_on.set()
        assert "Timed out" in str(error) and released.wait(60)
        assert not decode.planes[0][0]["key"].any()


@pytest.mark.parametrize("side", [0, 1])
def test_a_server_that_has_lost_a_rank_stops_pairing(side):
    """Else it would fill its peer's log, and keep its threads waiting."""
    with paired(SMALL, Side(2, HND, 16), Side(2, HND, 16)) as (prefill, decode):
        leader, follower = (prefill, decode)[side]._connectors
        follower.close()
        pull = decode.pull(prefill, prefill.hold(16, [0])[0], range(16), [0])
        assert isinstance(pull.exception(60), ConnectionError)
        wait_until(lambda: not any(thread.is_alive() for thread in leader._worker._threads))


def test_unwanted_prompts_are_released_early_and_forgotten_ones_expire():
    with paired(SMALL, ONE, ONE, kv_lease=1000) as (prefill, decode):
        name, released = prefill.hold(16, [0])
        decode.connector.decline(prefill.connector.engine_id, name)
        assert released.wait(60)
    with prefilling(SMALL, ONE, kv_lease=0.05) as prefill:
        assert prefill.hold(16, [0])[1].wait(60)
        wait_until(lambda: prefill.connector.stats().expired == 1)


def test_a_claimed_prompt_outlives_its_lease_and_a_release_may_come_first():
    now, released = [0], []
    leases = Leases(10, lambda: now[0])
    leases.release(TransferName("early", None))
    for name in ("early", "claimed", "idle"):
        leases.add(TransferName(name, 0), Held("", 1, [0], lambda n=name: released.append(n)))
    assert leases.claim(TransferName("claimed", 0))
    for now[0], expected in ((9, ["early"]), (10, ["early", "idle"])):
        leases.expire()
        assert released == expected


def test_decode_may_start_first_and_pairs_again_after_a_restart():
    with reserved_port() as port, decoding(SMALL, Side(2, NHD, 16), f"127.0.0.1:{port}") as decode:
        for sender in (ONE, Side(2, NHD, 4)):
            wait_until(lambda: decode.connector.unpaired())
            with prefilling(SMALL, sender, kv_port=port) as prefill:
                decode.wait_for_peers()
                check_random_bytes_arrive(SMALL, prefill, decode, range(16), [1, 0, 3, 2], [2])


def test_a_peer_that_never_answers_holds_up_no_other():
    with prefilling(SMALL, ONE) as prefill, socket.create_server(("127.0.0.1", 0)) as frozen:
        peers = (f"127.0.0.1:{frozen.getsockname()[1]}", prefill.connector.address)
        with decoding(SMALL, ONE, *peers) as decode:
            wait_until(lambda: list(decode.connector.unpaired()) == [peers[0]])
            check_random_bytes_arrive(SMALL, prefill, decode, range(16), [1], [2])
            frozen.close()


def listening_hosts():
    """Of this process's sockets, as /proc spells them."""
    ours = {str(path.resolve()).rpartition("[")[2][:-1] for path in Path("/proc/self/fd").iterdir()}
    tables = [path.read_text() for path in Path("/proc/self/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and row[9] in ours}


def test_by_default_nothing_listens_beyond_loopback(transport):
    with paired(SMALL, Side(2, HND, 16), ONE, **transport):
        assert listening_hosts() == {"0100007F"}


def test_a_wildcard_a_taken_port_or_an_open_door_is_refused():
    with pytest.raises(HexinferError, match="List the decode servers' hosts in --kv-peers"):
        prefilling(SMALL, ONE, kv_host="192.0.2.1", kv_secret="shared")
    with pytest.raises(HexinferError, match="not all of them"):
        prefilling(SMALL, ONE, kv_host="0.0.0.0")
    with prefilling(SMALL, ONE) as first, pytest.raises(HexinferError, match="--kv-port"):
        prefilling(SMALL, ONE, kv_port=Address.parse("", first.connector.address).port)


def test_a_decode_server_that_is_not_listed_is_refused():
    with (
        prefilling(SMALL, ONE, kv_peers=["127.0.0.2"]) as prefill,
        decoding(SMALL, ONE, prefill.connector.address) as decode,
        pytest.raises(
            HexinferError, match=r"Add '127\.0\.0\.1' to the prefill server's --kv-peers"
        ),
    ):
        decode.wait_for_peers()
