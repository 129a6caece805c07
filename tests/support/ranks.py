"""Ranks as threads of this process, which start in milliseconds and take any adapter."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import attrs
import torch
import torch.distributed as dist

from hexinfer import LLM, EngineOptions
from hexinfer.adapters.distributed.gloo import LOOPBACK
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.adapters.io.progress import no_progress
from hexinfer.domain import Fields, make_plan
from hexinfer.models import Llama
from hexinfer.models.parallel.ops import split_runtime
from hexinfer.ports import KernelSettings, StepShape
from hexinfer.ports.tensors import torch_dtype
from hexinfer.wiring import build as wiring
from hexinfer.wiring.loras import open_loras
from support.weights import weight_loader


@contextlib.contextmanager
def threaded_llm(model, size, *, adapters=None, last=None, apart=False, stages=1, **options):
    """An LLM whose ranks talk over gloo. `last` changes the last rank's options, or its model."""
    options |= {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
    settings, store, size = EngineOptions(threads=1, **options), dist.HashStore(), size * stages

    def join(rank):
        return TorchRanks(
            store, rank, size, neighbours=1 if apart else size, host=LOOPBACK, stages=stages
        )

    def follow(rank):
        changes = dict(last or {}) if rank == size - 1 else {}
        folder = changes.pop("model", model)
        wiring.follow(join(rank), folder, attrs.evolve(settings, **changes), adapters)

    with ThreadPoolExecutor(size) as pool, contextlib.ExitStack() as resources:
        followers = [pool.submit(follow, rank) for rank in range(1, size)]
        ranks = resources.enter_context(contextlib.closing(join(0)))
        choice = wiring._choose(model, settings, adapters, None, ranks)
        llm = LLM.__new__(LLM)
        loras = open_loras(model, choice.architecture, choice.plan, ())
        llm._engine = wiring._lead(choice, loras, ranks, no_progress, resources)
        llm._turn, llm._inboxes = threading.RLock(), {}
        yield llm
        failed = ranks.failure
    for follower in followers:
        assert failed or follower.result() is None


def answers(llm, prompts, params):
    return [
        (out.prompt_logprobs, [(each.token_ids, each.logprobs) for each in out.outputs])
        for out in llm.generate(prompts, params, use_tqdm=False)
    ]


def assert_as_one_rank(model, size, prompts, params, *, stages=1, **options):
    """The one rank has all the cache that it wants. Returns the others' stats."""
    with LLM(model, threads=1, **options | {"kv_cache_memory_bytes": None}) as llm:
        expected = answers(llm, prompts, params)
    with threaded_llm(model, size, stages=stages, **options) as llm:
        assert answers(llm, prompts, params) == expected
        stats = llm.engine.stats()
    assert not stats.used_blocks
    return stats


class TakingTurns:
    """The collective port in memory. One rank runs at a time, as Triton's interpreter needs."""

    def __init__(self, size):
        self.turn, self.barrier = threading.Lock(), threading.Barrier(size)
        self.local, self._parts = threading.local(), [None] * size
        self.size, self.reduced = size, set()

    def all_gather(self, out, part):
        out.copy_(torch.cat(self._swap(part)))

    def all_reduce(self, values):
        self.reduced.add(values.dtype)
        values.copy_(torch.stack(self._swap(values)).sum(0))

    def _swap(self, part):
        self._parts[self.local.rank] = part.clone()
        self.turn.release()
        try:
            self.barrier.wait()
            parts = self._parts.copy()
            self.barrier.wait()
        finally:
            self.turn.acquire()
        return parts


def split_layer(model, name, collective, x, residual, adapter, **options):
    """Each rank's `layer(x) + residual`, when it is handed only its own columns of `x`."""
    source, size = HuggingFaceModel(str(model)), collective.size
    spec = Llama(Fields(source.config(), "config.json")).spec
    layer = next(each for each in spec.linears if each.name == name)
    settings = EngineOptions(tensor_parallel_size=size, max_num_batched_tokens=32, **options)

    def run(rank):
        plan = make_plan(spec, adapter.platform, adapter.probe(), settings, rank=rank)
        runtime = wiring.open_runtime(adapter, KernelSettings(linear_backend=plan.linear_backend))
        runtime = split_runtime(runtime, collective, plan) if size > 1 else runtime
        weight = weight_loader(model, runtime, plan).linear(layer)
        own, dtype = plan.sharding.shares(layer)[1][rank], torch_dtype(plan.activation_dtype)
        part, out = x[:, own.start : own.stop].to(dtype), residual.to(dtype, copy=True)
        runtime.linear.bind(part, weight, out, residual=out).run(StepShape(len(x)))
        return out

    def in_turn(rank):
        collective.local.rank = rank
        try:
            with collective.turn:
                return run(rank)
        except BaseException:
            collective.barrier.abort()
            raise

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(in_turn, range(size)))
