"""KV transfer between two processes, beside a plain gloo send of the same bytes, in turns.

    python benchmarks/kv_transfer.py

A transfer is timed as the engine sees it: from asking for a prompt until its blocks are filled.
The plain send is one message, from contiguous memory to contiguous memory. The cache has the
shape of Llama 3 8B's unless the flags say otherwise. With --nixl, each round also moves the same
blocks over NIXL.
"""

import argparse
import itertools
import logging
import multiprocessing
import random
import secrets
import statistics
import tempfile
import time
from datetime import timedelta
from multiprocessing.connection import Connection

import torch

from hexinfer import EngineOptions
from hexinfer.adapters.distributed.gloo import LOOPBACK, open_gloo
from hexinfer.adapters.distributed.kv_transfer import connect
from hexinfer.adapters.distributed.kv_transfer.link import Rank
from hexinfer.adapters.distributed.kv_transfer.staging import as_bytes
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.domain import AttentionSpec, CacheSpec, DType, KVDType, Layout
from hexinfer.domain.cache.spec import dense_planes
from hexinfer.domain.kv_transfer.config import GLOO, NIXL
from hexinfer.domain.kv_transfer.plan import Side
from hexinfer.engine import KVTransfer
from hexinfer.ports import allocate_planes
from hexinfer.ports.connector import TransferName

BLOCK = 16
TARGET = 0.7
HND, NHD = Layout.HND, Layout.NHD
PAIRS = ((HND, HND), (NHD, NHD), (NHD, HND), (HND, NHD))


class End:
    """One process's cache and plain buffer. Every page is touched before the clock runs."""

    def __init__(self, arguments: argparse.Namespace, rank: int, meeting: str) -> None:
        torch.set_num_threads(1)
        # Of the warnings, only the one that says NIXL's figures would be gloo's.
        logging.getLogger("hexinfer").addFilter(lambda record: "over gloo" in record.getMessage())
        attention = AttentionSpec(arguments.heads, arguments.heads, arguments.head_size)
        self.specs = [CacheSpec(dense_planes(attention, KVDType.BFLOAT16))] * arguments.layers
        self.names = [GLOO, NIXL] if arguments.nixl else [GLOO]
        self.rank, self.count = rank, -(-arguments.tokens // BLOCK)
        self.device = TorchDevice(arguments.devices[rank])
        self.nbytes = arguments.tokens * sum(spec.bytes_per_token for spec in self.specs)
        self.plain = TorchDevice().zeros((self.nbytes,), DType.UINT8).fill_(1)
        store = torch.distributed.FileStore(meeting, 2)
        self.group = open_gloo(store, rank, 2, LOOPBACK, timedelta(minutes=5))

    def open(self, layout: Layout, connector: str, **options: object):
        planes = [allocate_planes(self.device, s, layout, self.count, BLOCK) for s in self.specs]
        flat = as_bytes(planes, layout)
        for layer in flat:
            for plane in layer.values():
                plane.fill_(1)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        side = Side(1, layout, BLOCK)
        rank = Rank(sends=self.rank == 0, number=0, side=side, specs=self.specs, planes=flat)
        return connect(
            rank, {}, EngineOptions(kv_transfer_config={"kv_connector": connector}, **options)
        )

    def blocks(self, scattered: bool) -> list[int]:
        return random.sample(range(self.count), self.count) if scattered else [*range(self.count)]


def send(arguments: argparse.Namespace, meeting: str, orders: Connection) -> None:
    end = End(arguments, 0, meeting)
    for layout, _ in PAIRS:
        connectors = [end.open(layout, each, kv_role="prefill", kv_port=0) for each in end.names]
        orders.send([(each.address, each.engine_id) for each in connectors])
        while (scattered := orders.recv()) is not None:
            name = TransferName(secrets.token_hex(16), 0)
            for each in connectors:
                each.hold(name, "", arguments.tokens, end.blocks(scattered), lambda: None)
            plain = end.group.send([end.plain], 1, 0)
            orders.send(name)
            plain.wait()
        for each in connectors:
            each.close()


def receive(arguments: argparse.Namespace, meeting: str, orders: Connection) -> None:
    end = End(arguments, 1, meeting)
    print(f"{end.nbytes / 1e6:.0f} MB, {' to '.join(arguments.devices)}, in GB/s")
    print(f"The targets for HND: gloo at {TARGET:.0%} of plain, and NIXL at 100% of gloo")
    print(f"{'layouts':12}{'blocks':13}" + "".join(f"{n:>15}" for n in ("plain", *end.names)))
    for sent, received in PAIRS:
        pairs = [
            (end.open(received, each, kv_role="decode", kv_peers=address), peer)
            for each, (address, peer) in zip(end.names, orders.recv(), strict=True)
        ]
        for connector, _ in pairs:
            KVTransfer(connector).wait_for_peers()
        for scattered in (False, True):
            rounds = []
            for _ in range(1 + arguments.rounds):
                orders.send(scattered)
                name, blocks = orders.recv(), end.blocks(scattered)
                marks = [time.perf_counter()]
                end.group.recv([end.plain], 0, 0).wait()
                marks.append(time.perf_counter())
                for connector, peer in pairs:
                    connector.pull(peer, name, "", range(arguments.tokens), blocks).result()
                    marks.append(time.perf_counter())
                rounds.append([end.nbytes / 1e9 / (b - a) for a, b in itertools.pairwise(marks)])
            rates = map(statistics.median, zip(*rounds[1:], strict=True))
            order = "scattered" if scattered else "consecutive"
            print(f"{sent} to {received}  {order:13}" + "".join(f"{rate:15.2f}" for rate in rates))
        for connector, _ in pairs:
            connector.close()
        orders.send(None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = {"tokens": 4096, "layers": 32, "heads": 8, "head-size": 128, "rounds": 7}
    for name, default in usual.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--devices", nargs=2, default=["cpu", "cpu"], metavar=("FROM", "TO"))
    parser.add_argument("--nixl", action="store_true")
    arguments, context = parser.parse_args(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    with tempfile.TemporaryDirectory() as folder:
        meeting = f"{folder}/store"
        sender = context.Process(target=send, args=(arguments, meeting, theirs), daemon=True)
        sender.start()
        theirs.close()
        receive(arguments, meeting, ours)
        sender.join()


if __name__ == "__main__":
    main()
