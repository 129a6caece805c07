"""The hybrids in quantised formats, and at their published sizes."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.wiring import plan_model
from support.families import contract
from support.models import edit_json, random_prompt

IDS = random_prompt(24)["prompt_token_ids"]
W8A8_CONFIG = Path(__file__).parents[1] / "data/llmcompressor/dynamic-symmetric/config.json"
FAMILIES = ["qwen3_5_moe", "qwen3_next", "lfm2", "nemotron_h"]
# The layers that published FP8 checkpoints leave as floats.
KEPT = re.compile(r"embed|lm_head|visual|in_proj_(a|b|ba)\.|gate\.weight")


def logprobs(folder, **options):
    with LLM(
        folder, dtype="float32", threads=1, max_model_len=64, max_num_seqs=2, **options
    ) as llm:
        return llm.engine.logits(IDS).log_softmax(-1)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_w4a8_costs_no_more_than_noise_of_its_size(model_type, tmp_path):
    """Random hybrids differ much in how they amplify errors. 4 bits miss a weight by 8%."""
    folder = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    exact, found = logprobs(folder), logprobs(folder, quantization="w4a8")
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name, weight in tensors.items():
        if weight.dim() == 2 and not KEPT.search(name):
            weight += 0.08 * weight.std() * torch.randn_like(weight)
    save_file(tensors, folder / "model.safetensors")
    assert 0 < (found - exact).abs().median() < 1.5 * (logprobs(folder) - exact).abs().median()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_checkpoint_in_block_fp8_equals_its_floats(model_type, tmp_path, caplog):
    folder = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    file, coded, kept = folder / "model.safetensors", {}, []
    floats = load_file(file)
    torch.manual_seed(0)
    for name, weight in floats.items():
        if weight.dim() != 2 or KEPT.search(name):
            kept.append(name.removesuffix(".weight"))
            continue
        scales = 2.0 ** -torch.randint(4, 8, [math.ceil(size / 32) for size in weight.shape])
        spread = torch.kron(scales, torch.ones(32, 32))[: len(weight), : weight.shape[1]]
        coded |= {name: (weight / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
        floats[name] = coded[name].float() * spread
    save_file(floats, file)
    expected = logprobs(folder)

    save_file(floats | coded, file)
    settings = {"weight_block_size": [32, 32], "modules_to_not_convert": kept}
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **settings})
    torch.testing.assert_close(logprobs(folder), expected, atol=1e-3, rtol=0)
    assert "does not use" not in caplog.text
    scheme = plan_model(folder, EngineOptions(max_model_len=64)).quantization.scheme
    names = (name.replace("backbone", "model").replace(".language_model", "") for name in kept)
    assert not [name for name in names if scheme(name)]


def save_as_w8a8(folder, **inputs):
    """Returns the log-probabilities of the floats that it stands for, and of those as W8A8."""
    file, coded, kept = folder / "model.safetensors", {}, []
    floats = load_file(file)
    for name, weight in floats.items():
        if weight.dim() != 2 or KEPT.search(name):
            kept.append(name.removesuffix(".weight"))
            continue
        scales = weight.abs().amax(1, keepdim=True) / 127
        coded |= {name: (weight / scales).round().to(torch.int8), f"{name}_scale": scales}
        floats[name] = coded[name] * scales
    save_file(floats, file)
    results = logprobs(folder), logprobs(folder, quantization="w8a8")
    save_file(floats | coded, file)
    settings = json.loads(W8A8_CONFIG.read_text())["quantization_config"]
    settings["config_groups"]["group_0"]["input_activations"] |= inputs
    edit_json(folder / "config.json", quantization_config=settings | {"ignore": kept})
    return results


@pytest.mark.parametrize("model_type", ["qwen3_5_moe", "nemotron_h", "deepseek_v3"])
def test_a_w8a8_checkpoint_with_experts_errs_no_more_than_w8a8_at_load(model_type, tmp_path):
    folder = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    exact, at_load = save_as_w8a8(folder)
    assert 0 < (logprobs(folder) - exact).abs().median() < (at_load - exact).abs().median()


def test_experts_with_asymmetric_inputs_are_refused(tmp_path):
    folder = contract("qwen3_next").tiny_model(tmp_path).save(tmp_path)
    save_as_w8a8(folder, symmetric=False)
    with pytest.raises(HexinferError, match="is an expert, whose int8 inputs must be dynamic"):
        plan_model(folder, EngineOptions(max_model_len=64))


QWEN3_5_35B = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        "dtype": "bfloat16",
        "vocab_size": 248_320,
        "hidden_size": 2048,
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "mtp_num_hidden_layers": 1,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 10_000_000,
            "partial_rotary_factor": 0.25,
            "mrope_interleaved": True,
            "mrope_section": [11, 11, 10],
        },
    },
}
NEMOTRON_NANO_4B = {
    "model_type": "nemotron_h",
    "torch_dtype": "bfloat16",
    "vocab_size": 131_072,
    "hidden_size": 3136,
    "intermediate_size": 12_544,
    "hybrid_override_pattern": "M-M-M-MM-M-M*-M-M*-M-M-M*-M-M-MM*-MMM-M-M-",
    "num_attention_heads": 40,
    "mamba_num_heads": 96,
    "mamba_head_dim": 80,
    "time_step_limit": [0.0, math.inf],
}


@pytest.mark.parametrize(
    ("config", "billions", "floats"),
    [
        (QWEN3_5_35B, 34.7, 30 * (32 * 128 * 128 + 3 * 8192)),
        (NEMOTRON_NANO_4B, 3.97, 21 * (96 * 80 * 128 + 3 * 9728)),
    ],
    ids=["qwen3.5", "nemotron"],
)
def test_four_ranks_each_plan_a_quarter_of_a_published_shape(config, billions, floats, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = plan_model(tmp_path, EngineOptions(tensor_parallel_size=4), profile="h100")
    assert plan.memory.footprint.weights == pytest.approx(2e9 * billions / 4, rel=0.02)
    assert sum(state.pieces * state.piece_size for state in plan.model.states) == floats / 4
