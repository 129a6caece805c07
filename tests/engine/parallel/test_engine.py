"""Whole engines, with threads as their ranks."""

import os
import shutil
import signal
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.adapters.shared.native.commands import NativeCommand
from hexinfer.adapters.shared.torch_device import TorchDevice, _CopiedMirror
from hexinfer.domain import Platform, StructuredOutputsParams
from hexinfer.ports import Kernels
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from hexinfer.wiring import plan_model
from support import ranks
from support.adapters import FakeAdapter
from support.families import GEMMA_4_LARGE, contract
from support.models import edit_json, oracle_logprobs, random_prompt, save_tiny_model
from support.ranks import threaded_llm

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)
PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 50)]


def answers(llm, prompts=PROMPTS, params=GREEDY):
    return ranks.answers(llm, prompts, params)


def assert_as_size_1(model, size, prompts=PROMPTS, params=GREEDY, **options):
    return ranks.assert_as_one_rank(model, size, prompts, params, **options)


@pytest.mark.parametrize("size", [2, 4])
def test_tokens_and_logprobs_are_size_1s_to_the_bit(biased_model, size):
    """Prompts run in chunks, and their scores need more rows than the head has."""
    params = GREEDY.replace(prompt_logprobs=1)
    assert_as_size_1(biased_model, size, params=params, max_num_batched_tokens=48, max_num_seqs=2)


@pytest.mark.parametrize(
    "options",
    [
        {"quantization": "w8a8", "kv_cache_layout": "NHD"},
        {"dtype": "bfloat16", "kv_cache_dtype": "fp8"},
        {"load_format": "dummy", "kv_cache_dtype": "int8_per_token_head"},
    ],
    ids=str,
)
def test_so_are_those_of_other_formats(biased_model, options):
    assert_as_size_1(biased_model, 4, **options)


def test_so_are_those_of_tied_weights_and_a_packed_cache(tmp_path):
    model = save_tiny_model(tmp_path, "qwen3", tie_word_embeddings=True, num_hidden_layers=5)
    assert_as_size_1(model, 2, kv_cache_dtype="turboquant_4bit_nc")


@pytest.mark.parametrize(("size", "stages"), [(2, 1), (1, 2)])
def test_sampling_grammars_drafts_and_embeddings_reach_every_rank(tiny_model, size, stages):
    torch.manual_seed(0)
    embedded = {"prompt_embeds": torch.randn(60, 96), "bidirectional_ranges": [[2, 9]]}
    digits = StructuredOutputsParams(regex="[0-9]{4}")
    prompts = ["abcabcabc", "Pick:", embedded, "ab" * 20]
    params = [
        GREEDY.replace(temperature=0.8, seed=3, n=2, repetition_penalty=1.3),
        GREEDY.replace(structured_outputs=digits, ignore_eos=False),
        GREEDY,
        GREEDY.replace(max_tokens=30, logit_bias={64: 20.0}),
    ]
    options = {"enable_prompt_embeds": True, "speculative_config": "ngram"}
    stats = assert_as_size_1(tiny_model, size, prompts, params, stages=stages, **options)
    assert stats.accepted_tokens


class Mirror(_CopiedMirror):
    def download(self):
        return self.tensor.clone().numpy


class RunsAhead(TorchDevice):
    """As on a GPU, the host's arrays are copies, and tokens in flight stay on the device."""

    asynchronous = True

    def mirror(self, rows, columns, dtype):
        return Mirror(self.zeros((rows, columns), dtype))


def test_a_device_that_sums_and_runs_ahead_follows_transformers(biased_model):
    gpu = FakeAdapter(Platform(name="gpu"), lambda: Kernels(device=RunsAhead()))
    with threaded_llm(biased_model, 4, adapters=[gpu]) as llm:
        assert llm.plan.sharding.sums_floats
        found = answers(llm)
    for prompt, (_, [(tokens, logprobs)]) in zip(PROMPTS, found, strict=True):
        known = prompt["prompt_token_ids"]
        best = oracle_logprobs(biased_model, [*known, *tokens[:-1]])[len(known) - 1 :].max(-1)
        assert list(tokens) == best.indices.tolist()
        scores = [step[token].logprob for token, step in zip(tokens, logprobs, strict=True)]
        assert scores == pytest.approx(best.values.tolist(), abs=1e-4)


def test_a_rank_holds_the_weights_that_were_planned(tmp_path):
    model = save_tiny_model(tmp_path, hidden_size=128, intermediate_size=256, vocab_size=512)
    planned = plan_model(model, EngineOptions(tensor_parallel_size=2)).memory.footprint.weights
    with threaded_llm(model, 2) as llm:
        assert llm.plan.memory.footprint.weights == planned
    assert planned < 0.51 * (model / "model.safetensors").stat().st_size


def test_no_value_outside_a_ranks_slice_is_used(tiny_model, tmp_path):
    """Rank 1's checkpoint has NaN wherever rank 0's share lies."""
    spoiled = shutil.copytree(tiny_model, tmp_path / "model")
    tensors = load_file(spoiled / "model.safetensors")
    for tensor in (each for each in tensors.values() if each.dim() == 2):
        tensor[: len(tensor) // 2] = torch.nan
    save_file(tensors, spoiled / "model.safetensors")
    with (
        LLM(tiny_model, threads=1) as one,
        threaded_llm(tiny_model, 2, last={"model": spoiled}) as two,
    ):
        assert answers(two) == answers(one)


def test_the_poorest_rank_sets_the_cache_of_all(tiny_model):
    block = 16 * 2 * 2 * 24 * 4
    with threaded_llm(tiny_model, 2, last={"kv_cache_memory_bytes": 5 * block}) as llm:
        assert (llm.engine.stats().total_blocks, llm.plan.max_model_len) == (5, 80)
        assert "rank 1" in llm.plan.notes[-1]
        found = answers(llm)
    with LLM(tiny_model, threads=1) as llm:
        assert found == answers(llm)


def test_ranks_that_were_started_differently_are_refused(tiny_model, model_copy):
    edit_json(model_copy / "config.json", rms_norm_eps=0.1)
    for last, name in (({"block_size": 8}, "block_size"), ({"model": model_copy}, "config.json")):
        with (
            pytest.raises(HexinferError, match=f"differ in {name}: rank 0 has .* rank 3 has"),
            threaded_llm(tiny_model, 4, last=last),
        ):
            pass


def test_ranks_on_other_machines_must_have_the_same_weights(tiny_model, model_copy):
    with threaded_llm(tiny_model, 2, last={"model": model_copy}, apart=True):
        pass
    tensors = load_file(tiny_model / "model.safetensors")
    tensors["model.norm.weight"][0] += 1
    save_file(tensors, model_copy / "model.safetensors")
    with (
        pytest.raises(HexinferError, match="differ in their weights"),
        threaded_llm(tiny_model, 2, last={"model": model_copy}, apart=True),
    ):
        pass


def test_one_ranks_loading_error_is_raised_on_rank_0(tiny_model, model_copy):
    os.truncate(model_copy / "model.safetensors", 100)
    with (
        pytest.raises(HexinferError, match=r"On rank 3: .* is truncated or damaged"),
        threaded_llm(tiny_model, 4, last={"model": model_copy}),
    ):
        pass


def test_ctrl_c_waits_for_the_step_and_a_second_ends_the_ranks(tiny_model, monkeypatch):
    presses, run = [], NativeCommand.run

    def interrupted(command, shape):
        while threading.current_thread() is threading.main_thread() and presses:
            signal.raise_signal(presses.pop())
        run(command, shape)

    monkeypatch.setattr(NativeCommand, "run", interrupted)
    with threaded_llm(tiny_model, 2) as llm:
        expected = answers(llm)
        presses.append(signal.SIGINT)
        with pytest.raises(KeyboardInterrupt):
            answers(llm)
        assert answers(llm) == expected
        presses += [signal.SIGINT] * 2
        with pytest.raises(KeyboardInterrupt):
            answers(llm)
        with pytest.raises(HexinferError, match="left a step unfinished"):
            answers(llm)


def test_two_engines_live_in_one_process(tiny_model):
    with threaded_llm(tiny_model, 2) as first, threaded_llm(tiny_model, 4) as second:
        assert answers(first) == answers(second)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(
    "model_type", ["gemma2", "gemma3", "granite", "ministral3", "olmo3", "phi3", "smollm3"]
)
def test_every_family_splits_with_no_code_of_its_own(tmp_path, model_type):
    """At size 4, two ranks hold copies of each KV head."""
    model = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    assert_as_size_1(model, 4)
    assert_as_size_1(model, 2, quantization="w8a8")


def test_the_dense_gemma_4_splits_too(tmp_path):
    """Its global layers have one KV head, which both ranks hold."""
    config = tiny_config("gemma4_text", GEMMA_4_LARGE | {"enable_moe_block": False})
    assert_as_size_1(TinyModel(config, tmp_path).save(tmp_path), 2)
