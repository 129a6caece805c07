"""What a model with recurrent state needs of the budget."""

import json
import re

import pytest
from typer.testing import CliRunner

from hexinfer import EngineOptions, HexinferError
from hexinfer.cli import app
from hexinfer.wiring import plan_model
from support.planning import suggestions

QWEN_9B = {
    "model_type": "qwen3_5_text",
    "dtype": "bfloat16",
    "vocab_size": 248_320,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_attention_heads": 16,
    "num_hidden_layers": 32,
    "num_key_value_heads": 4,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262_144,
}
# 24 layers, each with 32 matrices and the last 3 inputs of 8,192 channels.
STATE = 24 * 4 * (32 * 128 * 128 + 3 * 8192)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_9B))
    return tmp_path


def plan_on(folder, profile="h100", **options):
    return plan_model(folder, EngineOptions(**options), profile=profile)


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8", "int8_per_token_head", "turboquant_4bit_nc"])
@pytest.mark.parametrize("ranks", [1, 4])
def test_a_state_fills_its_blocks_with_little_padding(folder, kv_dtype, ranks):
    plan = plan_on(folder, kv_cache_dtype=kv_dtype, tensor_parallel_size=ranks)
    assert STATE <= ranks * plan.state_bytes <= 1.05 * STATE
    assert plan.cache_groups.block_bytes <= 1.05 * plan.block_size * plan.kv_bytes_per_token


def test_the_number_of_sequences_is_one_that_fits(folder):
    options = {"kv_cache_memory_bytes": "1GiB", "max_model_len": 4096}
    plan = plan_on(folder, **options)
    assert plan.max_num_seqs.value == (1 << 30) // (2 * plan.state_bytes + 512 * 32_768) == 8
    asked = plan_on(folder, max_num_seqs=64, **options)
    assert asked.max_num_seqs.value == 64 and "runs at most 20 at once" in asked.notes[-1]


def test_a_refusal_counts_the_state_and_its_cure_fits(folder):
    options = {"kv_cache_memory_bytes": "64MiB", "max_model_len": 4096}
    with pytest.raises(HexinferError, match="of state") as caught:
        plan_on(folder, **options)
    for cure in suggestions(str(caught.value)):
        assert plan_on(folder, **options | cure).full_sequences >= 1


def test_the_command_shows_the_state(folder):
    arguments = ["plan", str(folder), "--profile", "h100"]
    text, data = (CliRunner().invoke(app, arguments + more).stdout for more in ([], ["--json"]))
    assert re.search(r"^recurrent state +5\d.\d\d MiB a sequence", text, re.M)
    assert re.search(r"^max_num_seqs +256 ", text, re.M)
    assert json.loads(data)["state_bytes_per_sequence"] == pytest.approx(STATE, rel=0.05)
