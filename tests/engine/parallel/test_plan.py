"""What each rank holds, and what is refused, before any weight is read."""

import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from hexinfer import LLM, HexinferError
from hexinfer.adapters import cpu_x86
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.cli import app
from hexinfer.domain import DeviceFacts, EngineOptions, make_plan
from hexinfer.domain.planning.sharding import kv_heads_of, share_of
from hexinfer.domain.units import GIB
from hexinfer.models import Llama
from hexinfer.wiring import build_engine
from support.planning import LLAMA_8B, model_spec, plan_on, refusal

EIGHT_B = model_spec(LLAMA_8B)
HOST = (cpu_x86.hexinfer_adapter().platform, DeviceFacts(name="Host", total_memory=64 * GIB))


@given(st.integers(1, 16), st.integers(0, 5000))
def test_shares_cover_a_width_once_and_rank_0_has_the_longest(size, spare):
    shares = [share_of(size + spare, size, rank) for rank in range(size)]
    assert [column for share in shares for column in share] == list(range(size + spare))
    assert all(0 < len(share) <= len(shares[0]) for share in shares)


@pytest.mark.parametrize("size", [1, 2, 4, 8, 16, 32])
def test_a_rank_holds_just_the_kv_heads_that_its_queries_read(size):
    for rank in range(size):
        queries = range(rank * 32 // size, (rank + 1) * 32 // size)
        assert set(kv_heads_of(8, size, rank)) == {head // 4 for head in queries}


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "sizes"),
    [(9, 3, 2, "1, 3 or 9"), (12, 4, 6, "1, 2, 4 or 12"), (4, 2, 8, "1, 2 or 4")],
)
def test_a_size_that_does_not_divide_is_refused_with_those_that_do(heads, kv_heads, size, sizes):
    model = model_spec(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=64)
    assert refusal("h100", model, tensor_parallel_size=size).endswith(f"-size {sizes}.")


def test_an_architecture_that_declares_no_split_is_refused():
    linears = tuple(attrs.evolve(layer, split=None) for layer in EIGHT_B.linears)
    message = refusal("h100", attrs.evolve(EIGHT_B, linears=linears), tensor_parallel_size=2)
    assert "cannot be split" in message


def test_the_budget_is_one_ranks():
    whole, fourth, copied = (plan_on("h100", EIGHT_B, tensor_parallel_size=n) for n in (1, 4, 16))
    norms = 65 * 4096 * 4
    assert fourth.memory.footprint.weights - norms == (whole.memory.footprint.weights - norms) / 4
    assert fourth.kv_bytes_per_token == 32 * 2 * 2 * 128 * 2
    assert copied.kv_bytes_per_token == 32 * 2 * 1 * 128 * 2
    assert fourth.memory.total == whole.memory.total


def test_graphs_stay_on_where_the_platform_captures_collectives():
    plan = plan_on("h100", EIGHT_B, tensor_parallel_size=2)
    unable = attrs.evolve(plan.platform, captures_collectives=False)
    assert plan.graphs and not make_plan(EIGHT_B, unable, plan.device, plan.options).graphs


def test_a_model_too_large_for_one_gpu_fits_on_two():
    assert "no room" in refusal("t4", EIGHT_B, max_model_len=4096)
    assert plan_on("t4", EIGHT_B, max_model_len=4096, tensor_parallel_size=2).full_sequences > 1


def test_cpu_ranks_share_the_memory_and_cores_of_their_own_machine():
    platform, device = HOST[0], attrs.evolve(HOST[1], cores=16, free_memory=60 * GIB)
    options = EngineOptions(tensor_parallel_size=4)
    for neighbours, count in ((None, 4), (2, 2), (1, 1)):
        plan = make_plan(EIGHT_B, platform, device, options, neighbours=neighbours)
        assert (plan.threads, plan.memory.requested.value) == (16 // count, 32 * GIB // count)


def test_gpus_sum_float_layers_across_ranks_and_cpus_sum_int8_ones():
    def down(target, **options):
        layer = plan_on(target, EIGHT_B, tensor_parallel_size=2, **options).model.linears[6]
        return layer.outputs, layer.inputs

    assert down("h100") == down(HOST, quantization="w8a8") == (4096, 7168)
    assert down("h100", quantization="w8a8") == down(HOST) == (2048, 14_336)


def test_the_plan_command_shows_a_ranks_budget(tiny_model):
    arguments = ["plan", str(tiny_model), "-tp", "4"]
    text = " ".join(CliRunner().invoke(app, arguments).stdout.split())
    assert "Memory of each rank" in text
    assert "a copy of 1 of the 2 KV heads" in text
    plan = json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)
    assert (plan["tensor_parallel_size"], plan["kv_bytes_per_token"]) == (4, 2 * 2 * 24 * 4)


def test_what_cannot_reach_a_worker_is_refused_with_the_cure(tiny_model):
    options = EngineOptions(tensor_parallel_size=2)
    for model, objects in (
        (HuggingFaceModel(str(tiny_model)), {}),
        (tiny_model, {"adapters": [cpu_x86.hexinfer_adapter()]}),
        (tiny_model, {"architectures": {"LlamaForCausalLM": Llama}}),
    ):
        with pytest.raises(HexinferError, match="under torchrun"):
            build_engine(model, options, **objects)


@pytest.mark.parametrize(
    ("rank", "world", "message"),
    [("0", "4", "started 4 processes"), ("2", "2", "do not fit"), ("x", "2", "whole number")],
)
def test_a_launch_that_does_not_fit_is_refused(tiny_model, monkeypatch, rank, world, message):
    launch = {"RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in launch.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(HexinferError, match=message):
        LLM(tiny_model, tensor_parallel_size=2)
