"""Adding, refusing, aborting and streaming requests."""

import asyncio
import contextlib
import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import attrs
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, RequestError, SamplingParams
from hexinfer.adapters.cpu_x86 import hexinfer_adapter
from hexinfer.domain.requests.outputs import join_deltas
from hexinfer.engine import AsyncEngine
from hexinfer.wiring import build_engine
from support.logits import LogitHook
from support.models import TINY_VOCABULARY, random_prompt

GREEDY = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, device="cpu")


def drain(engine):
    deltas = []
    while engine.unfinished:
        deltas += engine.step()
    return deltas


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("", GREEDY, "empty"),
        ({"prompt_token_ids": []}, GREEDY, "empty"),
        (random_prompt(512), GREEDY, "512 tokens, and max_model_len is 512"),
        ("word " * 800_000, GREEDY, "max_model_len is 512"),
        ("a\ud800b", GREEDY, "lone surrogate at character 1"),
        ({"prompt_token_ids": [1, TINY_VOCABULARY]}, GREEDY, "from 0 to 319, not 320"),
        ({"prompt_token_ids": [-1]}, GREEDY, "not -1"),
        ({"prompt_token_ids": [1.0]}, GREEDY, "not 1.0"),
        ({"prompt_token_ids": "12"}, GREEDY, "list of integers"),
        ({"prompt": "a", "multi_modal_data": {"image": b""}}, GREEDY, "reads only text"),
        (None, GREEDY, "A prompt is a string"),
        ("a", SamplingParams(logit_bias={999: 1}), "logit_bias"),
        ("a", SamplingParams(stop_token_ids=[999]), "stop token"),
        ("a", {"temperature": 0}, "SamplingParams"),
        ("a", [GREEDY], "2 prompts and 1"),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and len(value) < 50 and value.isascii() else ""
    ),
)
def test_a_bad_request_is_refused_and_the_next_is_served(llm, prompt, params, cause):
    with pytest.raises(RequestError, match=cause):
        llm.generate(["fine", prompt], params)
    assert llm.engine.unfinished == 0
    assert len(llm.generate("fine", GREEDY)[0].outputs[0].token_ids) == 12


def test_a_huge_prompt_is_refused_after_tokenising_a_small_part(llm, monkeypatch):
    tokenizer, seen = llm.engine.tokenizer, []
    encode = tokenizer.encode
    monkeypatch.setattr(
        tokenizer, "encode", lambda text, **k: seen.append(len(text)) or encode(text, **k)
    )
    with pytest.raises(RequestError):
        llm.generate("x" * (4 << 20))
    assert sum(seen) < 100_000


def test_outputs_come_in_the_order_of_the_prompts(llm):
    prompts = ["long " * 20, {"prompt": "b"}, {"prompt_token_ids": np.array([4, 5])}]
    params = [attrs.evolve(GREEDY, max_tokens=count) for count in (9, 1, 4)]
    results = llm.generate(prompts, params)
    assert [len(result.outputs[0].token_ids) for result in results] == [9, 1, 4]
    assert [result.prompt for result in results] == [prompts[0], "b", None]
    assert llm.generate([]) == []


def test_an_abort_frees_its_blocks_at_once_and_leaves_the_others(llm):
    engine = llm.engine
    for name, length in (("dropped", 100), ("kept", 3)):
        engine.add(engine.prepare(random_prompt(length, 7), GREEDY), name)
    with pytest.raises(RequestError, match="in use"):
        engine.add(engine.prepare("a"), "kept")
    engine.step()
    engine.abort("dropped")
    engine.abort("never added")
    assert engine.stats().used_blocks == 1
    assert [delta.request_id for delta in drain(engine)] == ["kept"] * 11
    assert engine.stats().used_blocks == 0


def test_closing_a_stream_aborts_it(llm):
    with contextlib.closing(llm.stream("a", GREEDY)) as stream:
        next(stream)
    assert (llm.engine.unfinished, llm.engine.stats().used_blocks) == (0, 0)


def test_threads_and_streams_may_share_one_llm(llm):
    prompts = [random_prompt(5 + seed, seed) for seed in range(8)]
    expected = [result.outputs for result in llm.generate(prompts, GREEDY)]
    stream = llm.stream(prompts[0], GREEDY)
    begun = next(stream)
    with ThreadPoolExecutor(4) as pool:
        assert (
            list(pool.map(lambda prompt: llm.generate(prompt, GREEDY)[0].outputs, prompts))
            == expected
        )
    assert join_deltas([begun, *stream], None, ()).outputs == expected[0]


def test_an_interrupted_step_leaves_nothing_half_written_in_the_prefix_cache(tiny_model, llm):
    class Interrupted(LogitHook):
        pending = True

        def visit(self, logits):
            if self.pending:
                self.pending = False
                raise KeyboardInterrupt

    engine = build_engine(tiny_model, adapters=[Interrupted()])
    request = engine.prepare(random_prompt(50), GREEDY)
    engine.add(request)
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    assert (engine.unfinished, engine.stats().used_blocks) == (0, 0)
    engine.add(request)
    result = join_deltas(drain(engine), None, ())
    assert result.num_cached_tokens == 0
    assert result.outputs == llm.generate(random_prompt(50), GREEDY)[0].outputs


@pytest.mark.parametrize(
    "options", [{}, {"quantization": "w8a8", "kv_cache_dtype": "fp8"}], ids=str
)
def test_logits_that_are_not_finite_are_an_error_and_no_text(model_copy, options, caplog):
    tensors = {k: v.clone() for k, v in load_file(model_copy / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][3] = float("nan")
    save_file(tensors, model_copy / "model.safetensors")
    llm = LLM(model_copy, device="cpu", **options)
    with pytest.raises(HexinferError, match="not finite"):
        next(llm.stream({"prompt_token_ids": [1, 3]}, GREEDY))
    prompts = [{"prompt_token_ids": ids} for ids in ([1, 3], [1])]
    bad, good = (each.outputs[0] for each in llm.generate(prompts, GREEDY.replace(max_tokens=1)))
    assert (bad.finish_reason, bad.token_ids, good.finish_reason) == ("error", [], "length")
    assert "prompt 0 failed" in caplog.text


def test_closing_releases_the_model_and_refuses_more_work(tiny_model):
    with LLM(tiny_model, device="cpu") as llm:
        runner = weakref.ref(llm.engine._runner)
    gc.collect()
    assert runner() is None
    with pytest.raises(HexinferError, match="closed"):
        llm.generate("a")


def test_two_engines_with_different_layouts_live_in_one_process(tiny_model):
    one, other = (LLM(tiny_model, device="cpu", kv_cache_layout=name) for name in ("NHD", "HND"))
    streams = (each.stream(random_prompt(40), GREEDY) for each in (one, other))
    assert all(a == b for a, b in zip(*streams, strict=True))
    assert (one.plan.kv_cache_layout, other.plan.kv_cache_layout) == ("NHD", "HND")


def test_running_a_step_ahead_changes_no_answer(tiny_model):
    class Ahead:
        ports_version, platform, probe = 1, hexinfer_adapter().platform, hexinfer_adapter().probe

        def open(self, settings):
            kernels = hexinfer_adapter().open(settings)
            kernels.device.asynchronous = True
            return kernels

    def answers(adapter):
        options = EngineOptions(
            kv_cache_memory_bytes=100_000, max_num_batched_tokens=40, block_size=4
        )
        engine = build_engine(tiny_model, options, adapters=[adapter])
        for seed in range(20):
            params = SamplingParams(
                seed=seed,
                max_tokens=3 + 2 * seed,
                stop_token_ids=range(seed),
                min_tokens=seed % 3,
                logprobs=1,
                frequency_penalty=0.5 * (seed == 4),
                prompt_logprobs=0 if seed % 7 == 1 else None,
            )
            engine.add(engine.prepare(random_prompt(1 + 3 * seed, seed), params))
        deltas = drain(engine)
        assert engine.stats().preemptions > 0
        assert engine.stats().used_blocks == 0
        results = [
            join_deltas([d for d in deltas if d.request_id == str(i)], None, ()) for i in range(20)
        ]
        return [(result.outputs, result.prompt_logprobs) for result in results]

    assert answers(Ahead()) == answers(hexinfer_adapter())


def test_async_streams_get_their_own_answers_and_a_dropped_one_is_aborted(tiny_model, llm):
    prompts = [random_prompt(4 + seed, seed) for seed in range(5)]
    served = AsyncEngine(build_engine(tiny_model, EngineOptions(device="cpu")))

    async def whole(prompt):
        deltas = [delta async for delta in served.stream(served.engine.prepare(prompt, GREEDY))]
        return join_deltas(deltas, None, ()).outputs

    async def main():
        endless = served.engine.prepare("a", attrs.evolve(GREEDY, max_tokens=None, n=64))
        async with contextlib.aclosing(served.stream(endless)) as dropped:
            await anext(dropped)
        return await asyncio.gather(*map(whole, prompts))

    assert asyncio.run(main()) == [result.outputs for result in llm.generate(prompts, GREEDY)]
    assert served.engine.stats().used_blocks == 0
    served.close()


def test_an_abort_from_inside_a_step_waits_for_its_end(tiny_model):
    class Collector(LogitHook):
        def visit(self, logits):
            engine.abort("dropped")
            assert engine.unfinished == 2

    engine = build_engine(tiny_model, adapters=[Collector()])
    for name in ("dropped", "kept"):
        engine.add(engine.prepare("a", GREEDY), name)
    assert [delta.request_id for delta in engine.step()] == ["kept"]
    assert engine.unfinished == 1


def test_a_request_of_another_engine_is_refused_alone(tiny_model, llm):
    small = LLM(tiny_model, device="cpu", max_model_len=16)
    foreign = llm.engine.prepare(random_prompt(200), GREEDY)
    with pytest.raises(RequestError, match="this engine"):
        next(small.stream(foreign))
    with contextlib.closing(AsyncEngine(small.engine)) as served:

        async def first_delta(request):
            return await anext(served.stream(request))

        with pytest.raises(RequestError, match="this engine"):
            asyncio.run(first_delta(foreign))
        with pytest.raises(HexinferError, match="An AsyncEngine drives"):
            small.generate("a")
        assert served.failure is None


FORK_THEN_LEAVE = """
import asyncio, os, sys
from hexinfer import LLM, SamplingParams
from hexinfer.engine import AsyncEngine

llm, params = LLM(sys.argv[1], device="cpu", threads=2), SamplingParams(seed=1, ignore_eos=True)
expected = llm.generate("a", params)[0].outputs
if (child := os.fork()) == 0:
    os._exit(llm.generate("a", params)[0].outputs != expected)
assert os.waitpid(child, 0)[1] == 0

async def leave_running():
    AsyncEngine(llm.engine).submit(llm.engine.prepare("a", params.replace(n=999)), lambda _: None)
    await asyncio.sleep(0.05)

asyncio.run(leave_running())
"""


def test_a_forked_child_generates_and_a_process_may_end_in_mid_answer(tiny_model):
    subprocess.run([sys.executable, "-c", FORK_THEN_LEAVE, tiny_model], check=True, timeout=120)


def test_a_model_loaded_in_inference_mode_runs_outside_it(tiny_model):
    with torch.inference_mode():
        llm = LLM(tiny_model, device="reference")
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 12
