"""A prompt taken through `engine.kv_transfer`, and a record of the bytes at each end."""

import contextlib
import hashlib
from unittest import mock

from hexinfer import EngineOptions, SamplingParams
from hexinfer.adapters.distributed import kv_transfer
from hexinfer.adapters.distributed.kv_transfer.link import Link
from hexinfer.adapters.distributed.kv_transfer.over_nixl import OverNixl
from hexinfer.domain.kv_transfer.config import NIXL
from hexinfer.domain.requests.outputs import join_deltas
from hexinfer.wiring import build_engine

from .bare_caches import heads_of, token_bytes
from .server import wait_until

SMALL = {"device": "cpu", "threads": 1, "max_model_len": 256, "max_num_seqs": 4}


@contextlib.contextmanager
def engines(model, other=None, decoder=None, **both):
    options = SMALL | both
    with build_engine(model, EngineOptions(kv_role="prefill", kv_port=0, **options)) as sender:
        options |= {"kv_role": "decode", "kv_peers": sender.kv_transfer.address, **(decoder or {})}
        with build_engine(other or model, EngineOptions(**options)) as receiver:
            receiver.kv_transfer.wait_for_peers()
            yield sender, receiver
            wait_until(lambda: sender.stats().used_blocks == receiver.stats().used_blocks == 0)


def greedy(count, **more):
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **more)


def run(engine, request):
    engine.add(request)
    deltas = []
    while engine.unfinished:
        deltas += engine.step()
    return join_deltas(deltas, None, request.token_ids)


def prefill(engine, prompt):
    """Returns the params that name the prompt's KV."""
    [request], params = engine.kv_transfer.export([engine.prepare(prompt, greedy(1))])
    run(engine, request)
    return params


def decode(engine, prompt, sampling, params):
    [request] = engine.kv_transfer.fetch([engine.prepare(prompt, sampling)], params)
    return run(engine, request)


class KVRecorder:
    """While it is entered, notes the cache of each rank in this process at each transfer."""

    def __init__(self):
        self._caches, self._seen = {}, {}
        opener, mover = kv_transfer.open_connector, Link.move

        def open_connector(plan, planes, *rest):
            self._caches[_identity(planes)] = (plan, planes)
            return opener(plan, planes, *rest)

        def move(link, tokens, blocks):
            assert isinstance(link._transport, OverNixl) == (link._rank.connector == NIXL)
            if link._rank.sends:
                self._note(link._rank, tokens, blocks)
            mover(link, tokens, blocks)
            if not link._rank.sends:
                self._note(link._rank, tokens, blocks)

        self._patches = [
            mock.patch.object(kv_transfer, "open_connector", open_connector),
            mock.patch.object(Link, "move", move),
        ]

    def __enter__(self):
        for patch in self._patches:
            patch.start()
        return self

    def __exit__(self, *error):
        for patch in self._patches:
            patch.stop()

    def take(self, role):
        """{(layer, plane, head of the whole model): digest} of that side's last transfer."""
        return self._seen.pop(role)

    def _note(self, rank, tokens, blocks):
        plan, planes = self._caches[_identity(rank.planes)]
        seen = self._seen[plan.options.kv_role] = {}
        for layer, spec in enumerate(rank.specs):
            for plane in spec.planes:
                data = token_bytes(planes[layer][plane.name], blocks, tokens)
                assert data.any()
                for place, head in enumerate(heads_of(plane.heads, plan.ranks, plan.rank)):
                    digest = hashlib.sha256(data[:, place].numpy().tobytes()).hexdigest()
                    seen[layer, plane.name, head] = digest


def _identity(planes):
    return next(iter(planes[0].values())).data_ptr()
