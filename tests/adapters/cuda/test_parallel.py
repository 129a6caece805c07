"""NCCL and pipelines: a lone rank, two ranks that share a GPU, and two GPUs if there are."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.adapters.distributed.gloo import LOOPBACK
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.adapters.io.progress import no_progress
from hexinfer.engine.runner.bound_model import BoundModel
from hexinfer.engine.runner.loading import checked_step, load_model
from hexinfer.models.parallel.ops import split_runtime
from hexinfer.ports.program import is_capturable
from hexinfer.wiring import build as wiring
from hexinfer.wiring import open_runtime
from support.across_devices import check_greedy_tokens
from support.models import random_prompt
from support.one_gpu import PROMPTS, SMALL, run_two_ranks


def test_a_lone_rank_makes_each_exchange():
    ranks = TorchRanks(dist.HashStore(), 0, 1, neighbours=1, host=LOOPBACK)
    with contextlib.closing(ranks):
        collective = ranks.connect(open_runtime("cuda").device)
        part, out = torch.arange(8.0, device="cuda"), torch.zeros(8, device="cuda")
        collective.all_reduce(part)
        collective.broadcast(part)
        collective.all_gather(out, part)
        assert out.tolist() == list(range(8))


@pytest.mark.parametrize("quantization", [None, "w8a8"])
def test_a_split_step_is_one_graph_that_replays_as_it_runs(tiny_model, quantization):
    """The lone rank is the first of two, and stands in for the second's share of a gather."""
    options = EngineOptions(
        device="cuda", tensor_parallel_size=2, quantization=quantization, **SMALL
    )
    choice = wiring._choose(tiny_model, options, None, None, None)
    startup, plan = wiring._startup(choice, None, no_progress, contextlib.ExitStack()), choice.plan
    ranks = TorchRanks(dist.HashStore(), 0, 1, neighbours=1, host=LOOPBACK)
    with contextlib.closing(ranks):
        lone = ranks.connect(startup.runtime.device)
        collective = SimpleNamespace(
            all_reduce=lone.all_reduce,
            broadcast=lone.broadcast,
            all_gather=lambda out, part: [lone.all_gather(half, part) for half in out.chunk(2)],
        )
        runtime = split_runtime(startup.runtime, collective, plan)
        bound = BoundModel(load_model(startup, runtime)[0], runtime, plan, None, plan.memory.blocks)
        assert all(map(is_capturable, bound.step_commands))
        assert checked_step(bound, plan)[1].graphs


@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_two_ranks_on_one_gpu_replay_graphs_and_follow_transformers(tiny_model, size):
    report = run_two_ranks(tiny_model, device="cuda", **{size: 2})
    assert report["graphs"]
    check_greedy_tokens(tiny_model, zip(PROMPTS, report["tokens"], strict=True))


def test_a_rank_that_is_killed_within_a_graph_fails_the_request_and_the_other_ends(tiny_model):
    report = run_two_ranks(tiny_model, device="cuda", tensor_parallel_size=2, stop="SIGKILL")
    assert "Rank 1 of 2 has gone" in report["error"]


def test_more_ranks_than_gpus_are_refused(tiny_model):
    if torch.cuda.device_count() >= 4:
        pytest.skip("there are enough GPUs")
    with pytest.raises(HexinferError, match="need 4 GPUs"):
        LLM(tiny_model, device="cuda", tensor_parallel_size=4)


@pytest.mark.parametrize("quantization", [None, "w8a8"])
def test_two_gpus_give_the_tokens_of_one(tiny_model, quantization):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    prompts = [random_prompt(length) for length in (1, 40)]
    options = {"device": "cuda", "quantization": quantization, "kv_cache_memory_bytes": "16MiB"}
    tokens = []
    for size in (1, 2):
        with LLM(tiny_model, tensor_parallel_size=size, **options) as llm:
            results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12))
            tokens.append([result.outputs[0].token_ids for result in results])
    assert tokens[0] == tokens[1]
