"""The collective port over gloo, with threads as the ranks."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from hexinfer.adapters.distributed.gloo import LOOPBACK
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.adapters.torch_device import TorchDevice


def all_reduced(terms):
    size, store, done = len(terms), dist.HashStore(), threading.Barrier(len(terms), timeout=30)

    def run(rank):
        ranks = TorchRanks(store, rank, size, neighbours=size, host=LOOPBACK)
        with contextlib.closing(ranks):
            values = terms[rank].clone()
            ranks.connect(TorchDevice()).all_reduce(values)
            done.wait()
        return values

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


@pytest.mark.parametrize("rows", [2, 300], ids=["gathered", "ring"])
def test_sums_keep_every_integer_and_the_sign_of_zero(rows):
    torch.manual_seed(0)
    terms = torch.randint(-(2**29), 2**29, (3, rows, 500), dtype=torch.int32)
    assert all(total.equal(terms.sum(0).int()) for total in all_reduced(terms))
    assert all(total.signbit().all() for total in all_reduced(torch.full(terms.shape, -0.0)))
