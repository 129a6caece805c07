"""What is particular to NIXL. The connector's own tests run over both transports."""

import os
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.adapters.distributed.kv_transfer import over_nixl
from hexinfer.adapters.distributed.kv_transfer.over_nixl import OverNixl, matched
from hexinfer.domain import CachePlane, CacheSpec, DType, Layout
from hexinfer.domain.kv_transfer.plan import Side
from hexinfer.wiring import build_engine
from support import rank_pool
from support.bare_caches import check_random_bytes_arrive, paired
from support.hybrid import save_hybrid_model
from support.kv_transfer import SMALL, decode, engines, greedy, prefill, run
from support.models import random_prompt
from support.windows import save_windowed_model

NIXL = {"kv_transfer_config": {"kv_connector": "NixlConnector", "kv_role": "kv_both"}}
WIDE = [CacheSpec((CachePlane("key", 6, 512, DType.FLOAT32),))]
ONE = Side(1, Layout.HND, 16)


def only_say_where(transport, parcels):
    for spots, _, peer in parcels:
        transport._group.send_bytes(peer, over_nixl._TAG, over_nixl.extents_of(spots).tobytes())


def test_extents_are_cut_wherever_either_side_is():
    ours, theirs = matched(np.array([[100, 6], [0, 4]]), np.array([[50, 2], [70, 8]]))
    assert ours.tolist() == [[100, 2], [102, 4], [0, 4]]
    assert theirs.tolist() == [[50, 2], [70, 4], [74, 4]]


def test_a_run_of_heads_in_a_block_is_one_descriptor(monkeypatch):
    lengths, start = [], OverNixl._start

    def noting(self, peer, ours, theirs):
        lengths.extend(ours[:, 1].tolist())
        start(self, peer, ours, theirs)

    with paired(WIDE, ONE, Side(3, Layout.HND, 16), **NIXL) as pair:
        monkeypatch.setattr(OverNixl, "_start", noting)
        check_random_bytes_arrive(WIDE, *pair, range(48), [5, 1, 3], [0, 4, 2])
    assert lengths == [2 * 16 * 512 * 4] * 9


@pytest.mark.parametrize(
    ("sender", "receiver"),
    [
        (Side(1, Layout.NHD, 16), Side(2, Layout.HND, 16)),
        (Side(2, Layout.HND, 16), Side(1, Layout.NHD, 16)),
        (Side(1, Layout.NHD, 16), Side(2, Layout.NHD, 16)),
    ],
)
def test_a_side_that_lies_by_token_goes_through_buffers_in_turn(monkeypatch, sender, receiver):
    """Each pair of ranks has six messages, and a slow reader."""
    specs, lengths, start = WIDE * 6, [], OverNixl._start

    def slowly(self, peer, ours, theirs):
        lengths.extend(ours[:, 1].tolist())
        time.sleep(0.01)
        start(self, peer, ours, theirs)

    with paired(specs, sender, receiver, **NIXL) as pair:
        monkeypatch.setattr(OverNixl, "_start", slowly)
        check_random_bytes_arrive(specs, *pair, range(96), [5, 1, 3, 7, 0, 2], [0, 4, 2, 6, 1, 7])
    assert min(lengths) >= 3 * 16 * 512 * 4


def test_with_only_tcp_between_them_both_sides_take_gloo(monkeypatch, caplog):
    monkeypatch.setenv("UCX_TLS", "tcp")
    with paired(WIDE, Side(2, Layout.HND, 16), Side(3, Layout.HND, 16), **NIXL) as pair:
        check_random_bytes_arrive(WIDE, *pair, range(48), [5, 1, 3], [0, 4, 2])
    assert caplog.text.count("KV goes over gloo") == 2


def test_a_read_counts_only_if_the_blocks_were_held_to_its_end(monkeypatch):
    def giving_up(self, parcels):
        with self._progressing():
            only_say_where(self, parcels)
            self._group.hear(1, over_nixl._TAG)
        raise ConnectionError("It has waited too long.")

    monkeypatch.setattr(OverNixl, "_offer", giving_up)
    with paired(WIDE, ONE, ONE, **NIXL) as (sender, receiver):
        pull = receiver.pull(sender, sender.hold(16, [0])[0], range(16), [0])
        assert isinstance(pull.exception(60), ConnectionError)


def die_once_the_extents_are_sent(engine):
    def dying(self, parcels):
        only_say_where(self, parcels)
        os.kill(os.getpid(), signal.SIGKILL)

    OverNixl._offer = dying


def test_a_killed_peer_costs_only_recomputing(tiny_model):
    prompt = random_prompt(40)
    with rank_pool.rank_processes(1) as processes:
        sender = rank_pool.RemoteEngine(
            processes, tiny_model, kv_role="prefill", kv_port=0, **SMALL | NIXL
        )
        options = EngineOptions(
            kv_role="decode", kv_peers=sender.call(rank_pool.address), **SMALL | NIXL
        )
        with build_engine(tiny_model, options) as receiver, LLM(tiny_model, **SMALL) as alone:
            receiver.kv_transfer.wait_for_peers()
            params = sender.call(prefill, prompt)
            sender.call(die_once_the_extents_are_sent)
            output = decode(receiver, prompt, greedy(6), params)
            assert output.outputs == alone.generate(prompt, greedy(6))[0].outputs
            assert not output.num_cached_tokens and not receiver.stats().used_blocks


@pytest.mark.parametrize("save", [save_windowed_model, save_hybrid_model])
def test_windows_and_state_cross(tmp_path, save):
    prompt, params = random_prompt(70), greedy(6, logprobs=1)
    with engines(save(tmp_path), **NIXL) as (sender, receiver):
        output = decode(receiver, prompt, params, prefill(sender, prompt))
        assert output.outputs == run(sender, sender.prepare(prompt, params)).outputs
    assert output.num_cached_tokens >= 64


def test_ucx_leaves_sighup_to_the_process():
    with paired(WIDE, ONE, ONE, **NIXL):
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text())[1]
    assert not int(caught, 16) & (1 << (signal.SIGHUP - 1))


def test_vllms_roles_are_read_and_the_rest_is_refused_by_name(tiny_model, monkeypatch):
    producer = '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'
    assert EngineOptions(kv_transfer_config=producer).kv_role == "prefill"
    for options, cause in (
        (NIXL, "Give --kv-role"),
        ({"kv_transfer_config": producer, "kv_role": "decode"}, "one half of a pair"),
        ({"kv_transfer_config": {"kv_connector": "LMCacheConnectorV1"}}, "NixlConnector"),
    ):
        with pytest.raises(HexinferError, match=cause):
            EngineOptions(**options)
    with pytest.raises(HexinferError, match="differ in transport"), engines(tiny_model, None, NIXL):
        pass
    monkeypatch.setitem(sys.modules, "nixl", None)
    with pytest.raises(HexinferError, match=r"pip install 'hexinfer\[nixl\]'"):
        build_engine(tiny_model, EngineOptions(kv_transfer_config=producer))
