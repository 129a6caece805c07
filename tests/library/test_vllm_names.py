"""What vLLM's scripts call, on a tiny model. `LLM.generate` and transformers are the oracles."""

import asyncio

import pytest

from hexinfer import (
    LLM,
    AsyncLLM,
    EngineArgs,
    LLMEngine,
    RequestError,
    RequestOutputKind,
    SamplingParams,
)

SMALL = {"kv_cache_memory_bytes": "4MiB", "threads": 1}
PARAMS = SamplingParams(n=2, seed=1, max_tokens=6, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny_model):
    with LLM(tiny_model, **SMALL) as llm:
        yield llm


def on_async_llm(model, work):
    async def run():
        engine = AsyncLLM.from_engine_args(EngineArgs(model, **SMALL))
        try:
            return await work(engine)
        finally:
            engine.shutdown()

    return asyncio.run(run())


def streamed(model, params):
    async def collect(engine):
        return [each async for each in engine.generate("Hello", params, "id")]

    return on_async_llm(model, collect)


def stepped(model, params):
    engine, outputs = LLMEngine.from_engine_args(EngineArgs(model, **SMALL)), []
    engine.add_request("gone", "Bye", params)
    engine.add_request("id", "Hello", params)
    engine.abort_request(["gone"])
    while engine.has_unfinished_requests():
        outputs += engine.step()
    return outputs


@pytest.mark.parametrize("kind", RequestOutputKind)
@pytest.mark.parametrize("run", [streamed, stepped])
def test_each_kind_of_output_adds_up_to_the_whole_answer(llm, tiny_model, run, kind):
    [whole] = llm.generate("Hello", PARAMS)
    outputs = run(tiny_model, PARAMS.replace(output_kind=kind))
    assert [each.finished for each in outputs] == [False] * (len(outputs) - 1) + [True]
    assert {each.request_id for each in outputs} == {"id"}
    if kind is RequestOutputKind.DELTA:
        for answer in whole.outputs:
            pieces = [p for each in outputs for p in each.outputs if p.index == answer.index]
            assert "".join(piece.text for piece in pieces) == answer.text
    else:
        assert outputs[-1].outputs == whole.outputs
        assert len(outputs) == 1 or kind is RequestOutputKind.CUMULATIVE


def test_an_aborted_stream_ends_and_frees_its_id(tiny_model):
    async def work(engine):
        async for last in engine.generate("Hello", PARAMS.replace(max_tokens=500), "id"):
            await engine.abort(last.request_id)
        return last, [each async for each in engine.generate("Hello", PARAMS, "id")][-1]

    for result, reason in zip(on_async_llm(tiny_model, work), ("abort", "length"), strict=True):
        assert [answer.finish_reason for answer in result.outputs] == [reason] * 2


def test_the_tokenizer_answers_as_transformers_does(llm, tiny_model):
    from transformers import AutoTokenizer

    def answers(tokenizer):
        ids, chat = tokenizer.encode("café</s>"), [{"role": "user", "content": "Hi"}]
        return (
            (ids, tokenizer(["a", "bc"]).input_ids, tokenizer.tokenize("a b"), len(tokenizer)),
            (tokenizer.decode(ids), tokenizer.batch_decode([ids], skip_special_tokens=True)),
            (tokenizer.convert_ids_to_tokens(ids), tokenizer.convert_tokens_to_ids("</s>")),
            (tokenizer.bos_token_id, tokenizer.eos_token, tokenizer.pad_token),
            (tokenizer.vocab_size, tokenizer.get_vocab()),
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True),
            tokenizer.apply_chat_template(chat, return_dict=False),
        )

    assert answers(llm.get_tokenizer()) == answers(AutoTokenizer.from_pretrained(tiny_model))


def test_the_prefix_cache_is_reset_only_when_no_request_is_open(llm):
    def cached():
        return llm.generate("x" * 40, PARAMS)[0].num_cached_tokens

    cached()
    stream = llm.stream("y", PARAMS)
    next(stream)
    assert not llm.reset_prefix_cache() and cached() == 32
    stream.close()
    assert llm.reset_prefix_cache() and cached() == 0


def test_a_field_is_checked_as_it_is_set_and_a_running_request_keeps_its_own(llm):
    params = llm.get_default_sampling_params()
    with pytest.raises(RequestError, match="temperature"):
        params.temperature = -1
    params.max_tokens, params.ignore_eos = 3, True
    stream = llm.stream("Hello", params)
    params.max_tokens = 1
    assert sum(len(delta.token_ids) for delta in stream) == 3
    assert llm.get_default_sampling_params().max_tokens == 16
