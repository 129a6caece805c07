"""Windows that free their blocks change no bit. The oracles are transformers and a whole cache."""

import functools

import pytest

from hexinfer import LLM, EngineOptions, SamplingParams
from hexinfer.adapters.reference.attention import ReferenceAttention
from hexinfer.adapters.reference.command import HostCommand
from hexinfer.adapters.shared.torch_device import TorchDevice, _CopiedMirror
from hexinfer.domain import Platform
from hexinfer.ports import Kernels
from hexinfer.wiring import build_engine
from support.adapters import FakeAdapter
from support.kv_transfer import decode, greedy, prefill
from support.models import random_prompt
from support.ranks import threaded_llm
from support.server import wait_until
from support.windows import (
    WINDOW,
    assert_scores_follow_transformers,
    keeping_every_block,
    one_context,
    save_windowed_model,
)

OPTIONS = {"device": "cpu", "block_size": 4, "max_model_len": 200, "max_num_batched_tokens": 16}
PACKED = {"kv_cache_dtype": "turboquant_k3v4_nc"}
FEW = SamplingParams(max_tokens=50, seed=1, n=2, logprobs=2, allowed_token_ids=[5, 6, 7])
DOCUMENT = random_prompt(120)["prompt_token_ids"]
PROMPTS = [
    random_prompt(30, 1),
    *(
        {"prompt_token_ids": DOCUMENT + random_prompt(9, seed)["prompt_token_ids"]}
        for seed in (2, 3)
    ),
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_windowed_model(tmp_path_factory.mktemp("windowed"))


def answers(llm, prompts=PROMPTS, params=FEW):
    return [each.outputs for each in llm.generate(prompts, params, use_tqdm=False)]


@functools.cache
def unfreed(model, **options):
    with keeping_every_block():
        llm = LLM(model, threads=1, **OPTIONS | options)
    assert not llm.plan.cache_groups.has_windows
    return llm


def tight(model, **options):
    """Options with just the blocks for one context."""
    options = OPTIONS | options
    return options | {"threads": 1, "kv_cache_memory_bytes": one_context(model, **options)}


@pytest.mark.parametrize(
    ("kept", "options"),
    [
        ({}, {}),
        ({}, {"enable_prefix_caching": False, "block_size": 7, "kv_cache_layout": "NHD"}),
        ({}, {"speculative_config": "ngram"}),
        (PACKED, {}),
        (PACKED, {"kv_cache_layout": "NHD"}),
        ({"kv_cache_dtype": "int8_per_token_head"}, {}),
    ],
    ids=str,
)
def test_preempted_answers_have_the_bits_of_a_cache_that_frees_nothing(model, kept, options):
    with LLM(model, **tight(model, **kept, **options)) as llm:
        assert llm.plan.memory.kv_cache < 0.55 * 200 * llm.plan.kv_bytes_per_token
        assert llm.plan.cache_groups.interleaved == (kept == PACKED)
        assert answers(llm) == answers(unfreed(model, **kept))
        if "speculative_config" in options:  # drafts are for a batch with rows to spare
            assert answers(llm, PROMPTS[1], FEW.replace(n=1, logit_bias={5: 3})) == answers(
                unfreed(model), PROMPTS[1], FEW.replace(n=1, logit_bias={5: 3})
            )
        stats = llm.engine.stats()
    assert stats.preemptions and not stats.used_blocks
    assert bool(stats.accepted_tokens) == ("speculative_config" in options)


def test_a_second_question_and_a_next_turn_come_from_the_cache_and_follow_transformers(model):
    params = greedy(20, logprobs=2)
    with LLM(model, **tight(model)) as llm:
        llm.generate(PROMPTS[1], params)
        [second] = llm.generate(PROMPTS[2], params)
        turn = {"prompt_token_ids": [*second.prompt_token_ids, *second.outputs[0].token_ids, 1, 2]}
        [third] = llm.generate(turn, params)
    assert (second.num_cached_tokens, third.num_cached_tokens) == (120, 148)
    assert_scores_follow_transformers(model, second.prompt_token_ids, second.outputs[0])
    assert_scores_follow_transformers(model, third.prompt_token_ids, third.outputs[0])


def test_bidirectional_ranges_longer_than_the_window_keep_their_bits(model):
    options = {"enable_prompt_embeds": True, "max_num_batched_tokens": 2 * WINDOW + 4}
    prompt = PROMPTS[1] | {"bidirectional_ranges": [(3, 9), (70, 70 + 2 * WINDOW + 4)]}
    with LLM(model, **tight(model, **options)) as llm:
        assert answers(llm, prompt) == answers(unfreed(model, **options), prompt)


def test_two_ranks_keep_the_bits(model):
    options = tight(model, **PACKED)
    del options["threads"], options["device"]
    with threaded_llm(model, 2, **options) as llm:
        assert answers(llm, PROMPTS[1]) == answers(unfreed(model, **PACKED), PROMPTS[1])


class Snapshots(_CopiedMirror):
    def download(self):
        snapshot = self.tensor.numpy().copy()
        return lambda: snapshot


class Watchful(TorchDevice, ReferenceAttention):
    """Runs ahead on copies of the host's buffers, and checks what lies before each window."""

    asynchronous = True
    passed = 0

    def mirror(self, rows, columns, dtype):
        return Snapshots(self.zeros((rows, columns), dtype))

    def attend(self, queries, spec, batch, cache, out):
        command = super().attend(queries, spec, batch, cache, out)

        def run(shape):
            for row in range(shape.sequences if spec.window else 0):
                start = int(batch.lengths[row] - batch.query_counts[row]) - 3 * spec.window
                blocks = batch.block_tables[row, : max(0, start) // OPTIONS["block_size"]]
                assert not any(plane[blocks].any() for plane in cache.planes.values())
                self.passed += len(blocks)
            command.run(shape)

        return HostCommand(run)


def test_a_device_that_runs_ahead_finds_only_zeros_before_a_window(model):
    device = Watchful()
    kernels = Kernels(device=device, attention={"reference": device})
    adapter = FakeAdapter(Platform(name="watchful"), lambda: kernels)
    options = tight(model) | {"device": "auto"}
    with LLM(model, adapters=[adapter], **options) as llm:
        prompt = random_prompt(70)
        [found] = answers(llm, prompt, FEW.replace(max_tokens=8))
    assert device.passed
    for answer in found:
        assert_scores_follow_transformers(model, prompt["prompt_token_ids"], answer)


@pytest.mark.parametrize(
    ("kept", "decoder"), [({}, {"block_size": 6}), (PACKED, {"kv_cache_layout": "NHD"})], ids=str
)
def test_a_transfer_sends_only_the_windows_and_keeps_the_bits(model, kept, decoder):
    roles = {"kv_role": "prefill", "kv_port": 0}
    with build_engine(model, EngineOptions(**tight(model, **kept), **roles)) as sender:
        roles = {"kv_role": "decode", "kv_peers": sender.kv_transfer.address}
        options = EngineOptions(**tight(model, **kept, **decoder), **roles)
        with build_engine(model, options) as receiver:
            receiver.kv_transfer.wait_for_peers()
            short = FEW.replace(max_tokens=8)
            # The others find the document's global layers in the cache, and pull its last window.
            for prompt in (*PROMPTS[1:], {"prompt_token_ids": DOCUMENT[:106]}):
                output = decode(receiver, prompt, short, prefill(sender, prompt))
                assert [output.outputs] == answers(unfreed(model, **kept), prompt, short)
            stats = receiver.kv_transfer.stats()
            assert (stats.transfers, stats.failures) == (3, 0)
            assert stats.tokens <= 128 + 2 * (2 * WINDOW + receiver.plan.block_size)
            assert stats.bytes < 0.7 * stats.tokens * receiver.plan.kv_bytes_per_token
            wait_until(lambda: sender.stats().used_blocks == receiver.stats().used_blocks == 0)
