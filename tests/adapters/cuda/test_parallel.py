"""NCCL: its calls on one GPU, and a split model where there are two."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.adapters.distributed.gloo import LOOPBACK
from hexinfer.adapters.distributed.group import TorchRanks
from hexinfer.wiring import open_runtime
from support.models import random_prompt


def test_a_lone_rank_makes_each_exchange():
    ranks = TorchRanks(dist.HashStore(), 0, 1, neighbours=1, host=LOOPBACK)
    with contextlib.closing(ranks):
        collective = ranks.connect(open_runtime("cuda").device)
        part, out = torch.arange(8.0, device="cuda"), torch.zeros(8, device="cuda")
        collective.all_reduce(part)
        collective.broadcast(part)
        collective.all_gather(out, part)
        assert out.tolist() == list(range(8))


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
