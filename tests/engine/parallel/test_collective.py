"""The collective port over gloo, with threads as the ranks."""

import contextlib
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hexinfer import HexinferError
from hexinfer.adapters.distributed import heartbeat
from hexinfer.adapters.distributed.gloo import FOREVER, LOOPBACK, open_gloo
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.adapters.shared.torch_device import TorchDevice
from support.server import wait_until

THREADS = Path("/proc/self/task")


def on_each_rank(size, work, *, apart=False):
    store, done = dist.HashStore(), threading.Barrier(size, timeout=30)

    def run(rank):
        ranks = TorchRanks(store, rank, size, neighbours=1 if apart else size, host=LOOPBACK)
        with contextlib.closing(ranks):
            work(ranks, ranks.connect(TorchDevice()))
            done.wait()

    with ThreadPoolExecutor(size) as pool:
        list(pool.map(run, range(size)))


def all_reduced(terms):
    totals = terms.clone()
    on_each_rank(len(terms), lambda ranks, collective: collective.all_reduce(totals[ranks.rank]))
    return totals


@pytest.mark.parametrize("rows", [2, 301], ids=["short", "long"])
def test_sums_keep_every_integer_and_the_sign_of_zero(rows):
    torch.manual_seed(0)
    terms = torch.randint(-(2**29), 2**29, (3, rows, 500), dtype=torch.int32)
    assert all(total.equal(terms.sum(0).int()) for total in all_reduced(terms))
    assert all(total.signbit().all() for total in all_reduced(torch.full(terms.shape, -0.0)))


def test_rank_0_gives_up_on_a_rank_that_never_sends(monkeypatch):
    monkeypatch.setattr("hexinfer.adapters.distributed.group.STEP_TIMEOUT", timedelta(seconds=2))
    monkeypatch.setattr("hexinfer.adapters.distributed.group._VERDICT_SECONDS", 0.1)

    def gather_alone(ranks, collective):
        if ranks.rank == 0:
            with pytest.raises(HexinferError, match="lost touch"):
                collective.all_gather(torch.zeros(2), torch.zeros(1))

    on_each_rank(2, gather_alone)


@pytest.fixture
def stop_beats(monkeypatch):
    """Makes a second of silence too long. Calling it has one rank's beats never start."""
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 0.05)
    jobs = heartbeat.Heartbeat.jobs
    return lambda rank: monkeypatch.setattr(
        heartbeat.Heartbeat, "jobs", lambda self: [] if self._group.rank() == rank else jobs(self)
    )


def test_a_long_step_is_not_taken_for_a_frozen_rank(stop_beats):
    def gather_late(ranks, collective):
        ranks.mark_loaded()
        end = time.monotonic() + 1.5
        while ranks.rank == 1 and time.monotonic() < end:
            torch.ones(256, 256) @ torch.ones(256, 256)
        collective.all_gather(torch.zeros(3), torch.zeros(1))
        assert ranks.failure is None

    on_each_rank(3, gather_late, apart=True)


def test_only_one_long_wait_for_the_device_is_a_stall(monkeypatch):
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 1)
    turns = []

    def next_turn(seconds):
        turns.append(seconds)
        if len(turns) in (3, 5, 7):  # two waits of two turns, and then one that never ends
            watch.__exit__()
            watch.__enter__()

    watch = heartbeat.StallWatch(SimpleNamespace(wait=next_turn))
    assert watch.wait_for_stall(3) and len(turns) == 10


def test_a_silent_rank_is_borne_while_it_loads_and_then_fails_a_long_message(stop_beats):
    stop_beats(2)

    def send_to_the_deaf(ranks, collective):
        if ranks.rank == 0:
            time.sleep(1.3)
            assert ranks.failure is None
            ranks.mark_loaded()
            with pytest.raises(HexinferError, match="Rank 2 of 3 has stopped answering"):
                collective.broadcast(torch.zeros(1 << 20))
        wait_until(lambda: ranks.failure)

    on_each_rank(3, send_to_the_deaf)


@pytest.mark.parametrize("apart", [False, True])
def test_only_ranks_on_other_machines_give_up_on_a_silent_rank_0(stop_beats, monkeypatch, apart):
    stop_beats(0)
    monkeypatch.setattr(heartbeat, "MISSED_BEATS", 2)

    def follow(ranks, _):
        if ranks.rank:
            ranks.mark_loaded()
            if apart:
                with pytest.raises(HexinferError, match="Rank 0 of 2 has stopped answering"):
                    ranks.receive()
            else:
                time.sleep(0.5)
                assert ranks.failure is None

    on_each_rank(2, follow, apart=apart)


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("exchange", ["all_reduce", "broadcast"])
def test_a_rank_that_ends_within_a_message_is_noticed(monkeypatch, exchange, victim):
    """Nearly all of the time goes on the wire, and an abort closes the sockets as a kill does."""
    for limit in ("STEP_TIMEOUT", "FOREVER"):
        monkeypatch.setattr(f"hexinfer.adapters.distributed.group.{limit}", timedelta(seconds=20))

    def exchange_until_the_end(ranks, collective):
        values = torch.zeros(16 << 20)
        getattr(collective, exchange)(values)
        if ranks.rank == victim:
            threading.Timer(0.01, ranks.abort, ["It has gone."]).start()
        with pytest.raises(HexinferError, match="has gone"):
            while True:
                getattr(collective, exchange)(values)

    start = time.monotonic()
    on_each_rank(2, exchange_until_the_end)
    assert time.monotonic() - start < 20, "It waited for the time limit."


def test_only_gloos_own_threads_give_up_preempting():
    before, policy = set(THREADS.iterdir()), os.sched_getscheduler(0)
    group = open_gloo(dist.HashStore(), 0, 1, LOOPBACK, FOREVER)
    started = set(THREADS.iterdir()) - before
    assert {os.sched_getscheduler(int(thread.name)) for thread in started} == {os.SCHED_BATCH}
    assert os.sched_getscheduler(0) == policy
    del group
