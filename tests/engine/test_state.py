"""Recurrent state keeps its bits. The oracles are transformers, and each prompt run on its own."""

import contextlib
import functools

import pytest

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from support.families import SETTINGS
from support.hybrid import SHAPE, room_for, save_hybrid_model
from support.kv_transfer import decode, engines, greedy, prefill
from support.models import random_prompt
from support.ranks import threaded_llm
from support.windows import assert_scores_follow_transformers

OPTIONS = {"device": "cpu", "threads": 1, "max_model_len": 192, "max_num_seqs": 4}
FEW = SamplingParams(max_tokens=40, seed=1, n=2, logprobs=2, allowed_token_ids=[5, 6, 7])
REPETITIVE = FEW.replace(n=1, max_tokens=60, temperature=4, allowed_token_ids=[5, 6])
DOCUMENT = random_prompt(90)["prompt_token_ids"]
PROMPTS = [
    random_prompt(30, 1),
    *({"prompt_token_ids": [*DOCUMENT, *range(first, first + 9)]} for first in (10, 20)),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_hybrid_model(tmp_path_factory.mktemp("hybrid"))


def answers(llm, prompts=PROMPTS, params=FEW):
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]


def from_scratch(model):
    return LLM(model, **OPTIONS | {"max_num_seqs": 1}, enable_prefix_caching=False)


@pytest.fixture(scope="module")
def alone(model):
    with from_scratch(model) as llm:
        yield functools.partial(answers, llm)


@pytest.mark.parametrize(
    "options",
    [{"max_num_batched_tokens": 7}, {"enable_prefix_caching": False, "kv_cache_layout": "NHD"}],
    ids=str,
)
def test_chunks_batches_and_preemption_keep_the_bits(model, alone, options):
    with LLM(model, **room_for(model, 1, **OPTIONS | options)) as llm:
        assert answers(llm) == alone()
        stats = llm.engine.stats()
    assert stats.preemptions and not stats.used_blocks


def test_snapshots_keep_the_bits_and_follow_transformers(model, alone):
    with LLM(model, **OPTIONS) as llm:
        llm.generate(PROMPTS[1], FEW)
        [second] = llm.generate(PROMPTS[2], FEW)
        turn = {"prompt_token_ids": [*second.prompt_token_ids, *second.outputs[1].token_ids, 1, 2]}
        [third] = llm.generate(turn, FEW)
        stats = llm.engine.stats()
    assert (second.num_cached_tokens, third.num_cached_tokens) == (80, 128)
    assert stats.prefix_hits == 96 + (80 + 96) + 2 * 128, "second answers start from snapshots"
    assert [second.outputs, third.outputs] == alone([PROMPTS[2], turn])
    assert_scores_follow_transformers(model, third.prompt_token_ids, third.outputs[0])


@pytest.mark.parametrize(("spare", "cached"), [(2, 0), (30, 144)])
def test_a_rejected_draft_rolls_the_state_back_and_an_accepted_one_leaves_snapshots(
    model, alone, spare, cached
):
    with LLM(model, **room_for(model, spare, **OPTIONS, speculative_config="ngram")) as llm:
        [[answer]] = found = answers(llm, PROMPTS[1], REPETITIVE)
        turn = {"prompt_token_ids": [*PROMPTS[1]["prompt_token_ids"], *answer.token_ids, 1]}
        [second] = llm.generate(turn, greedy(3, logprobs=2))
        stats = llm.engine.stats()
    assert 0 < stats.accepted_tokens < stats.draft_tokens and not stats.used_blocks
    assert found == alone(PROMPTS[1], REPETITIVE)
    assert second.num_cached_tokens == cached
    assert [second.outputs] == alone(turn, greedy(3, logprobs=2))


@pytest.mark.parametrize("family", ["lfm2", "nemotron_h"])
def test_the_other_kinds_of_state_keep_their_bits_too(tmp_path, family):
    model = TinyModel(tiny_config(family, SETTINGS[family]), tmp_path)
    with from_scratch(model) as plain, LLM(model, **OPTIONS, speculative_config="ngram") as llm:
        assert answers(llm, PROMPTS[1:], REPETITIVE) == answers(plain, PROMPTS[1:], REPETITIVE)
        stats = llm.engine.stats()
    assert stats.prefix_hits and 0 < stats.accepted_tokens < stats.draft_tokens


def test_two_ranks_keep_the_bits(model, alone):
    with threaded_llm(model, 2, max_model_len=192, speculative_config="ngram") as llm:
        params = REPETITIVE.replace(max_tokens=20)
        assert answers(llm, PROMPTS[1:], params) == alone(PROMPTS[1:], params)
        assert llm.engine.stats().prefix_hits and llm.engine.stats().draft_tokens


def test_a_transfer_keeps_the_bits_and_serves_every_answer(model, alone):
    params = FEW.replace(max_tokens=8)
    with engines(model, decoder={"kv_cache_layout": "NHD"}) as (sender, receiver):
        # The second has most of its keys cached, and the last is shorter than a block.
        for prompt, cached in ((PROMPTS[1], 96), (PROMPTS[2], 96), (random_prompt(9, 7), 0)):
            before = receiver.stats().prefix_hits
            output = decode(receiver, prompt, params, prefill(sender, prompt))
            assert [output.outputs] == alone(prompt, params)
            assert output.num_cached_tokens == cached <= receiver.stats().prefix_hits - before
        stats = receiver.kv_transfer.stats()
        assert (stats.transfers, stats.tokens, stats.failures) == (2, 96 + 16, 0)
        output = decode(receiver, PROMPTS[0], params, prefill(sender, random_prompt(30, 8)))
        assert [output.outputs] == alone(PROMPTS[0], params) and not output.num_cached_tokens


@contextlib.contextmanager
def ranks_of_a_pair(model, senders, receivers):
    def start(size, **options):
        options |= {"block_size": 64, "max_model_len": 192, "max_num_seqs": 2}
        if size == 1:
            return LLM(model, threads=1, **options)
        return threaded_llm(model, size, **options)

    with start(senders, kv_role="prefill", kv_port=0) as sender:
        address = sender.engine.kv_transfer.address
        with start(receivers, kv_role="decode", kv_peers=address) as receiver:
            receiver.engine.kv_transfer.wait_for_peers()
            yield sender.engine, receiver.engine


@pytest.mark.parametrize("sizes", [(2, 1), (1, 2)], ids=str)
def test_state_crosses_between_different_numbers_of_ranks(tmp_path, sizes):
    wide = SHAPE | {"linear_key_head_dim": 128, "linear_value_head_dim": 64}  # as real heads are
    model = TinyModel(tiny_config("qwen3_5_text", wide), tmp_path).save(tmp_path)
    params = greedy(3, logprobs=2)
    with ranks_of_a_pair(model, *sizes) as (sender, receiver), from_scratch(model) as plain:
        output = decode(receiver, PROMPTS[1], params, prefill(sender, PROMPTS[1]))
        assert [output.outputs] == answers(plain, PROMPTS[1], params)
    assert output.num_cached_tokens == 64


def test_unless_a_rank_has_part_of_a_piece(model):
    with (
        pytest.raises(HexinferError, match="give both one --tensor-parallel-size"),
        ranks_of_a_pair(model, 1, 2),
    ):
        pass


def test_a_pair_with_different_blocks_is_refused_by_name(model):
    with (
        pytest.raises(HexinferError, match="give both the same --block-size"),
        engines(model, decoder={"block_size": 32}),
    ):
        pass
