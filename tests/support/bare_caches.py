"""Connectors on caches with no model. Every rank is in this process."""

import contextlib
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import torch

from hexinfer import EngineOptions
from hexinfer.adapters.distributed.kv_transfer import Ranks, connect
from hexinfer.adapters.distributed.kv_transfer.link import Rank
from hexinfer.adapters.distributed.kv_transfer.staging import as_bytes
from hexinfer.adapters.shared.torch_device import TorchDevice
from hexinfer.domain.cache.spec import CacheSpec
from hexinfer.engine import KVTransfer
from hexinfer.ports import allocate_planes
from hexinfer.ports.connector import TransferName


class BareServer:
    def __init__(self, specs, side, *, blocks=8, facts=None, device="cpu", **options):
        self.side, options = side, EngineOptions(**options)
        self.planes = [
            [
                allocate_planes(
                    TorchDevice(device), _share(spec, side), side.layout, blocks, side.block_size
                )
                for spec in specs
            ]
            for _ in range(side.size)
        ]
        others = Ranks(torch.distributed.HashStore(), "127.0.0.1") if side.size > 1 else None

        def open_rank(number):
            rank = Rank(
                sends=options.kv_role == "prefill",
                number=number,
                side=side,
                specs=specs,
                planes=as_bytes(self.planes[number], side.layout),
            )
            return connect(rank, facts or {}, options, others)

        with ThreadPoolExecutor(side.size) as pool:
            self._connectors = list(pool.map(open_rank, range(side.size)))
        self.connector = self._connectors[0]

    def hold(self, tokens, blocks, digest="same"):
        """Returns its name, and an event that is set once it is released."""
        name, released = TransferName(secrets.token_hex(16), 0), threading.Event()
        self.connector.hold(name, digest, tokens, blocks, released.set)
        return name, released

    def pull(self, peer, name, tokens, blocks):
        return self.connector.pull(peer.connector.engine_id, name, "same", tokens, blocks)

    def wait_for_peers(self):
        KVTransfer(self.connector).wait_for_peers()

    def close(self):
        for connector in self._connectors:
            connector.close()


def prefilling(specs, side, **settings):
    usual = {"kv_role": "prefill", "kv_port": 0}
    return contextlib.closing(BareServer(specs, side, **usual | settings))


def decoding(specs, side, *peers, **settings):
    return contextlib.closing(BareServer(specs, side, kv_role="decode", kv_peers=peers, **settings))


@contextlib.contextmanager
def paired(specs, sender, receiver, devices=("cpu", "cpu"), **settings):
    shared = {name: settings.get(name) for name in ("kv_secret", "kv_transfer_config")}
    with (
        prefilling(specs, sender, device=devices[0], **settings) as prefill,
        decoding(specs, receiver, prefill.connector.address, device=devices[1], **shared) as decode,
    ):
        decode.wait_for_peers()
        yield prefill, decode


def token_bytes(plane, blocks, tokens):
    """uint8 [tokens, heads, bytes], read through the plane's own strides."""
    return plane.view(torch.uint8)[list(blocks)].flatten(0, 1)[tokens.start : tokens.stop].cpu()


def heads_of(total, size, rank):
    copies = [head for head in range(total) for _ in range(max(1, size // total))]
    return copies[rank * len(copies) // size : (rank + 1) * len(copies) // size]


def check_random_bytes_arrive(specs, prefill, decode, tokens, sent_from, sent_to):
    """Every rank gets its heads of those tokens, and no other byte changes."""
    generator, wholes = torch.Generator().manual_seed(0), {}
    for layer, spec in enumerate(specs):
        for plane in spec.planes:
            slots = prefill.planes[0][layer][plane.name].shape[:2]
            shape = (*slots, plane.heads, plane.width * plane.dtype.size)
            whole = torch.randint(1, 256, shape, dtype=torch.uint8, generator=generator)
            wholes[layer, plane] = whole
            for rank, planes in enumerate(prefill.planes):
                held = heads_of(plane.heads, prefill.side.size, rank)
                planes[layer][plane.name].view(torch.uint8).copy_(whole[:, :, held])
    if torch.accelerator.is_available():
        torch.accelerator.synchronize()  # as an engine has, before it lends blocks
    name, released = prefill.hold(tokens.stop, sent_from)
    decode.pull(prefill, name, tokens, sent_to).result(60)
    assert released.wait(60)
    for (layer, plane), whole in wholes.items():
        for rank, planes in enumerate(decode.planes):
            held, stored = heads_of(plane.heads, decode.side.size, rank), planes[layer][plane.name]
            wanted = token_bytes(whole, sent_from, tokens)[:, held]
            assert token_bytes(stored, sent_to, tokens).equal(wanted)
            assert stored.view(torch.uint8).count_nonzero() == wanted.numel()


def _share(spec, side):
    return CacheSpec(
        tuple(attrs.evolve(plane, heads=max(1, plane.heads // side.size)) for plane in spec.planes)
    )
