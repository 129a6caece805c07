"""Pipelines, with threads as their ranks."""

import shutil

import attrs
import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.domain import make_plan
from hexinfer.domain.platform.declaration import LinearBackendSpec
from hexinfer.domain.units import GIB
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from hexinfer.wiring import plan_model
from support import lora, ranks
from support.families import GEMMA_4, SETTINGS
from support.graphs import graphs_adapter
from support.hybrid import SHAPE, save_hybrid_model
from support.models import random_prompt, save_tiny_model
from support.planning import LLAMA_8B, model_spec, plan_on, refusal
from support.ranks import answers, threaded_llm
from support.windows import save_windowed_model

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, logprobs=2)
PROMPTS = [random_prompt(length, seed=length) for length in (1, 21, 50, 8, 50)]
THREE = {"num_hidden_layers": 3}
SHAPES = {
    "llama": THREE | {"tie_word_embeddings": True},
    "deepseek_v3": SETTINGS["deepseek_v3"] | THREE,
    "qwen3_5_text": SHAPE,
    # Per-layer embeddings cross each cut, and the last two layers share a cache.
    "gemma4_text": GEMMA_4
    | {"layer_types": ["sliding_attention"] * 2 + ["full_attention"] * 2}
    | {"num_kv_shared_layers": 1},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    widths = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 512}
    return save_tiny_model(tmp_path_factory.mktemp("three"), **THREE, **widths)


def assert_as_one_rank(model, stages, params=GREEDY, size=1, **options):
    return ranks.assert_as_one_rank(model, size, PROMPTS, params, stages=stages, **options)


@pytest.mark.parametrize("model_type", SHAPES)
def test_2_and_3_stages_have_one_ranks_bits(tmp_path, caplog, model_type):
    """Prompts run in chunks, and their scores need more rows than the head has."""
    model = TinyModel(tiny_config(model_type, SHAPES[model_type]), tmp_path).save(tmp_path)
    options = {"max_num_batched_tokens": 48, "max_num_seqs": 4, "max_model_len": 64}
    assert_as_one_rank(model, 2, params=GREEDY.replace(prompt_logprobs=1), **options)
    assert_as_one_rank(model, 3, quantization="w8a8", **options)
    assert "does not use" not in caplog.text


def test_each_stage_can_be_split(biased_model):
    assert_as_one_rank(biased_model, 2, size=2, max_num_batched_tokens=48)


@pytest.mark.parametrize("save", [save_windowed_model, save_hybrid_model])
def test_windows_and_state_survive_preemption_with_steps_on_their_way(tmp_path, save):
    model, options = save(tmp_path), {"max_model_len": 128, "max_num_seqs": 5}
    plan = plan_model(model, EngineOptions(pipeline_parallel_size=3, **options))
    room = plan.cache_groups.blocks_for(128) * plan.cache_groups.block_bytes * 3 // 2
    params = GREEDY.replace(max_tokens=75, temperature=0.9, seed=1)
    stats = assert_as_one_rank(model, 3, params=params, kv_cache_memory_bytes=room, **options)
    assert stats.preemptions


def test_adapters_that_take_turns_in_a_slot_reach_every_stage(model, tmp_path):
    first, second = (lora.save_adapter(tmp_path / str(n), model, seed=n) for n in range(2))
    mixed, options = [first, None, second, first, second], {"enable_lora": True, "max_loras": 1}
    with LLM(model, **options) as one, threaded_llm(model, 1, stages=3, **options) as three:
        assert lora.answers(three, PROMPTS, mixed) == lora.answers(one, PROMPTS, mixed)


def test_each_stage_has_a_batch_and_dropped_ones_leave_no_trace(model):
    with LLM(model) as one, threaded_llm(model, 1, stages=3) as three:
        engine = three.engine
        for seed in range(6):
            engine.add(engine.prepare(random_prompt(4, seed), GREEDY))
        assert [len(engine.step()) for _ in range(5)] == [6, 0, 0, 2, 2]
        engine._drop_everything()
        assert answers(three, PROMPTS, GREEDY) == answers(one, PROMPTS, GREEDY)
        assert engine.logits([1, 2, 3]).equal(one.engine.logits([1, 2, 3]))


@pytest.mark.parametrize("stale", [None, "block_tables"])
def test_each_stage_checks_and_replays_its_own_graphs(model, stale):
    devices = []
    options = {"max_num_seqs": 4, "adapters": [graphs_adapter(stale, devices)]}
    with LLM(model) as llm:
        expected = [tokens for _, [(tokens, _)] in answers(llm, PROMPTS, GREEDY)]
    with threaded_llm(model, 1, stages=2, **options) as llm:
        checked = [device.replays for device in devices]
        assert [tokens for _, [(tokens, _)] in answers(llm, PROMPTS, GREEDY)] == expected
    replayed = [device.replays > count for device, count in zip(devices, checked, strict=True)]
    assert replayed == [not stale] * 2


def test_a_stage_reads_only_its_own_layers(model, tmp_path):
    spoiled = shutil.copytree(model, tmp_path / "model")
    tensors = load_file(spoiled / "model.safetensors")
    for name in (each for each in tensors if ".layers.2." not in each):
        tensors[name] = torch.zeros(1)
    save_file(tensors, spoiled / "model.safetensors")
    planned = plan_model(model, EngineOptions(pipeline_parallel_size=3)).memory.footprint.weights
    with LLM(model) as one, threaded_llm(model, 1, stages=3, last={"model": spoiled}) as three:
        assert answers(three, PROMPTS, GREEDY) == answers(one, PROMPTS, GREEDY)
        assert three.plan.memory.footprint.weights == pytest.approx(planned, rel=0.01)


def test_layers_are_dealt_out_by_memory(model):
    whole = plan_on("h100", model_spec(LLAMA_8B))

    def shares(*memories):
        place = (whole.whole_model, whole.platform, whole.device)
        options = EngineOptions(pipeline_parallel_size=len(memories))
        plans = (
            make_plan(*place, options, rank=n, memories=memories) for n in range(len(memories))
        )
        return [plan.memory.footprint.weights / whole.memory.footprint.weights for plan in plans]

    assert shares(GIB, GIB) == pytest.approx([0.5, 0.5], abs=0.02)
    assert shares(2 * GIB, GIB, 5 * GIB) == pytest.approx([0.25, 0.125, 0.625], abs=0.03)
    for share, layers in ((0.05, 2), (0.9, 1)):
        with threaded_llm(model, 1, stages=2, last={"gpu_memory_utilization": share}) as llm:
            assert len(llm.plan.model.attention) == layers


def test_an_embedding_table_counts_as_no_work_while_there_is_room():
    """Llama 3 8B's table weighs as much as five layers in int8, and its head as half that."""
    whole = plan_on("h100", model_spec(LLAMA_8B))
    options = EngineOptions(pipeline_parallel_size=2, quantization="w8a8", quantize_lm_head=True)

    def first_stages_layers(memory):
        place = (whole.whole_model, whole.platform, whole.device)
        return len(make_plan(*place, options, memories=[memory] * 2).model.attention)

    assert (first_stages_layers(80 * GIB), first_stages_layers(6 * GIB)) == (15, 12)


def test_stages_with_unlike_linear_backends_make_the_same_cuts():
    """Else some layers would run twice, or not at all."""
    whole = plan_on("h100", attrs.evolve(model_spec(LLAMA_8B), tied_embeddings=True))
    copying = LinearBackendSpec(name="copying", shares_tied_weights=False)
    other = attrs.evolve(whole.platform, linear_backends=(copying,))
    options = EngineOptions(pipeline_parallel_size=2)
    first = make_plan(whole.whole_model, whole.platform, whole.device, options)
    second = make_plan(whole.whole_model, other, whole.device, options, rank=1)
    assert first.stage.end == second.stage.start


def test_what_it_cannot_do_is_refused_by_name(model):
    assert refusal("h100", model_spec(LLAMA_8B), pipeline_parallel_size=33).endswith("-size 32.")
    with pytest.raises(HexinferError, match=r"pipeline-parallel-size .* --kv-role"):
        EngineOptions(pipeline_parallel_size=2, kv_role="prefill")
    swapped = {"pipeline_parallel_size": 1, "tensor_parallel_size": 2}
    with (
        pytest.raises(HexinferError, match="differ in tensor_parallel_size"),
        threaded_llm(model, 1, stages=2, last=swapped),
    ):
        pass
