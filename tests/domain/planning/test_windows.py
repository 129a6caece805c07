"""What a model with windows needs of the cache."""

import json
import re

import pytest
from typer.testing import CliRunner

from hexinfer.cli import app
from support.planning import LLAMA_8B, model_spec, plan_on, refusal, suggestions, windowed


@pytest.mark.parametrize("profile", ["h100", "arc-b580", "spacemit-k1"])
@pytest.mark.parametrize("layers", [6, 12])
def test_five_windows_to_a_global_layer_fit_32k_in_a_quarter_of_the_memory(profile, layers):
    options = {"max_model_len": 32_768, "max_num_seqs": 1}
    whole = plan_on(profile, model_spec(num_hidden_layers=layers), **options).memory.kv_cache
    plan = plan_on(profile, windowed(layers), kv_cache_memory_bytes=whole // 4, **options)
    assert (plan.max_model_len, plan.full_sequences) == (32_768, 1)


@pytest.mark.parametrize("kv_dtype", ["auto", "int8_per_token_head", "turboquant_4bit_nc"])
@pytest.mark.parametrize(
    "model",
    [
        *(windowed(layers) for layers in (26, 34, 48, 62)),  # Gemma 3's depths
        windowed(36, 128, 2),
        windowed(60, kv_heads=2, head_size=128),
    ],
    ids=lambda model: str(len(model.attention)),
)
def test_layers_of_any_kind_and_size_share_blocks_with_little_padding(model, kv_dtype):
    plan = plan_on("h100", model, kv_cache_dtype=kv_dtype, max_model_len=32_768)
    cache = plan.cache_groups
    assert sorted(layer for group in cache.groups for layer in group) == [
        *range(len(model.attention))
    ]
    # TurboQuant's four uncompressed layers are large, and a layer is never split.
    most = 1.125 if "turboquant" in kv_dtype else 1.05
    assert cache.blocks_for(16) * cache.block_bytes <= most * 16 * plan.kv_bytes_per_token
    assert len(cache.groups) <= 32


def test_a_window_that_the_context_never_leaves_changes_nothing():
    plans = [
        plan_on("h100", model, max_model_len=1024) for model in (windowed(6), windowed(6, None))
    ]
    assert plans[0].as_json() == plans[1].as_json()


def test_a_refusal_names_the_longest_context_that_fits_beside_the_windows():
    options = {"max_model_len": 100_000, "kv_cache_memory_bytes": 100 << 20}
    cure = suggestions(refusal("h100", windowed(6), **options))[0]
    plan = plan_on("h100", windowed(6), **options | cure)
    assert plan.kv_tokens == plan.max_model_len > 4 * (100 << 20) // plan.kv_bytes_per_token


def test_the_command_shows_each_kind(tmp_path):
    kinds = (["sliding_attention"] * 3 + ["full_attention"]) * 8
    config = {"architectures": ["MinistralForCausalLM"], "layer_types": kinds, "head_dim": 128}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | config | {"sliding_window": 896}))
    arguments = ["plan", str(tmp_path), "--profile", "h100", "--max-model-len", "32768"]
    text, data = (CliRunner().invoke(app, arguments + more).stdout for more in ([], ["--json"]))
    # A layer takes 4 KiB a token. A window holds 896 tokens, 128 for a transfer, 1,024 and 32.
    assert re.search(r"^whole history +8 layers +32,768 bytes a token +1.00 GiB a seq", text, re.M)
    assert re.search(r"^window of 896 +24 layers +98,304 bytes a token +195.00 MiB a", text, re.M)
    assert json.loads(data)["kv_kinds"][1] == {
        "window": 896,
        "layers": 24,
        "bytes_per_token": 98_304,
        "bytes_per_sequence": 2080 * 98_304,
    }
