"""Adapters side by side, and beside the engine's other features."""

import asyncio
import functools

import attrs
import pytest

from hexinfer import LLM, AsyncLLM, EngineArgs, EngineOptions, LoRARequest
from hexinfer.adapters.shared.native import NativeAdapter, native_platform, usable_isas
from hexinfer.wiring import build_engine, plan_model
from support.kv_transfer import greedy, run
from support.lora import GREEDY, SMALL, answers, check_mixed_batch, save_adapter
from support.models import random_prompt
from support.ranks import threaded_llm

PROMPTS = [random_prompt(length, seed=length) for length in (1, 40, 7, 70, 3, 18)]
ON = SMALL | {"enable_lora": True, "device": "cpu"}


@pytest.fixture(scope="module")
def mixed(adapters):
    return [*adapters, None, *adapters[:2]]


@pytest.fixture(scope="module")
def alone(llm, mixed):
    return [answers(llm, *each)[0] for each in zip(PROMPTS, mixed, strict=True)]


def test_more_adapters_than_slots_each_give_their_merged_model(tiny_model, tmp_path):
    check_mixed_batch(tiny_model, tmp_path, PROMPTS, device="cpu", **SMALL)


@pytest.mark.parametrize(
    "options",
    [
        {"max_loras": 1, "threads": 3, "max_num_batched_tokens": 13},
        {"max_lora_rank": 40, "speculative_config": "ngram"},
        {"max_loras": 2, "kv_cache_memory_bytes": "96KiB", "max_model_len": 80},
    ],
    ids=str,
)
def test_the_batch_the_slots_and_preemption_change_no_bit(tiny_model, mixed, alone, options):
    with LLM(tiny_model, **ON | options) as llm:
        assert answers(llm, PROMPTS, mixed) == alone


def test_nor_does_the_isa(tiny_model, mixed, alone):
    for isa in usable_isas():
        adapter = NativeAdapter(native_platform("cpu", 0, onednn=False), isa=isa)
        with LLM(tiny_model, adapters=[adapter], **ON | {"device": "auto"}) as llm:
            assert answers(llm, PROMPTS, mixed) == alone, isa


@pytest.mark.parametrize("quantization", [None, "w8a8", "w4a8"])
def test_nor_do_ranks_and_the_base_has_the_bits_that_it_has_with_lora_off(
    tiny_model, mixed, quantization
):
    options = ON | {"quantization": quantization, "max_loras": 2}
    with LLM(tiny_model, **options) as llm:
        expected = answers(llm, PROMPTS, mixed)
    with LLM(tiny_model, **options | {"enable_lora": False}) as llm:
        assert answers(llm, PROMPTS[3], None) == [expected[3]]
    del options["threads"]
    with threaded_llm(tiny_model, 2, **options) as llm:
        assert answers(llm, PROMPTS, mixed) == expected


def test_the_prefix_cache_goes_by_an_adapters_weights_and_not_its_name(llm, tiny_model, tmp_path):
    def cached(adapter):
        [result] = llm.generate(random_prompt(40, seed=9), GREEDY, lora_request=adapter)
        return result.num_cached_tokens

    first, copy = (save_adapter(tmp_path / name, tiny_model) for name in "ab")
    assert [cached(each) for each in (None, first, first, copy, None)] == [0, 0, 32, 32, 32]
    assert cached(save_adapter(tmp_path / "a", tiny_model, seed=1)) == 0
    assert cached(save_adapter(tmp_path / "a", tiny_model, lora_alpha=3)) == 0


def test_kv_is_fetched_only_for_the_adapter_that_made_it(tiny_model, adapters, llm):
    prefill = EngineOptions(kv_role="prefill", kv_port=0, **ON)
    with build_engine(tiny_model, prefill) as sender:
        decode = EngineOptions(kv_role="decode", kv_peers=sender.kv_transfer.address, **ON)
        with build_engine(tiny_model, decode) as receiver:
            receiver.kv_transfer.wait_for_peers()
            for adapter, fetched in zip([*adapters[:2], None], (39, 0, 0), strict=True):
                request = sender.prepare(PROMPTS[1], greedy(1), lora_request=adapters[0])
                [request], params = sender.kv_transfer.export([request])
                run(sender, request)
                request = receiver.prepare(PROMPTS[1], GREEDY, lora_request=adapter)
                result = run(receiver, *receiver.kv_transfer.fetch([request], params))
                assert result.num_cached_tokens == fetched
                assert result.outputs[0].logprobs == answers(llm, PROMPTS[1], adapter)[0][1]


def test_chat_stream_and_async_take_an_adapter(tiny_model, llm, adapters):
    adapter = LoRARequest("named", 7, str(adapters[0].lora_path))
    [result] = llm.chat([{"role": "user", "content": "Hi"}], GREEDY, lora_request=adapter)
    prompt, tokens = {"prompt_token_ids": result.prompt_token_ids}, result.outputs[0].token_ids
    assert answers(llm, prompt, adapter)[0][0] == tokens != answers(llm, prompt, None)[0][0]
    streamed = llm.stream(prompt, GREEDY, lora_request=adapter)
    assert [token for delta in streamed for token in delta.token_ids] == tokens

    async def last(engine):
        return [each async for each in engine.generate(prompt, GREEDY, "0", adapter)][-1]

    engine = AsyncLLM.from_engine_args(EngineArgs(tiny_model, **ON))
    try:
        assert asyncio.run(last(engine)).outputs[0].token_ids == tokens
    finally:
        engine.shutdown()


def test_the_plan_counts_the_slots_that_are_then_allocated(tiny_model, llm):
    off = attrs.evolve(llm.plan.options, enable_lora=False)
    plan = functools.partial(plan_model, tiny_model)
    planned = plan(llm.plan.options).memory.footprint.weights - plan(off).memory.footprint.weights
    with build_engine(tiny_model, off) as engine:
        taken = llm.plan.memory.footprint.weights - engine.plan.memory.footprint.weights
    assert planned == taken > 0
