"""W8A8 from llmcompressor's checkpoints (see scripts/write-w8a8-checkpoints), and at load."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.ports import KernelSettings, StepShape
from hexinfer.ports.ops.linear import GATED_LINEAR
from hexinfer.wiring import open_runtime, plan_model
from support.accuracy import all_logprobs, divergence, perplexity
from support.models import SMOLLM_135M, edit_json, oracle_logprobs, random_prompt
from support.prose import PROSE
from support.weights import weight_loader

FIXTURES = Path(__file__).parents[1] / "data" / "llmcompressor"
SCHEMES = ["dynamic-symmetric", "dynamic-asymmetric", "static-symmetric", "static-asymmetric"]
BACKENDS = [("cpu", "native"), ("cpu", "onednn"), ("reference", "torch")]


def exact_layer(tensors, name, scheme, x):
    """The layer from the checkpoint's own tensors, with its sums in int64."""
    zero_point = torch.zeros(1)
    if scheme.startswith("static"):
        scale = tensors[f"{name}.input_scale"].float()
        zero_point = tensors.get(f"{name}.input_zero_point", zero_point).float()
    elif scheme == "dynamic-symmetric":
        scale = x.abs().amax(-1, keepdim=True) / 127
    else:
        low, high = x.amin(-1, keepdim=True).clamp(max=0), x.amax(-1, keepdim=True).clamp(min=0)
        scale = (high - low) / 255
        zero_point = (-128 - low / scale).round()
    steps = ((x / scale).round() + zero_point).clamp(-128, 127) - zero_point
    sums = steps.long() @ tensors[f"{name}.weight"].long().T
    y = sums.double() * scale.double() * tensors[f"{name}.weight_scale"].double().flatten()
    return y + tensors.get(f"{name}.bias", torch.zeros(1)).double()


def assert_each_layer_is_exact(folder, scheme, device, backend):
    plan = plan_model(folder, EngineOptions(device=device, linear_backend=backend))
    runtime = open_runtime(device, KernelSettings(linear_backend=backend, threads=2))
    weights = weight_loader(folder, runtime, plan)
    tensors = load_file(folder / "model.safetensors")
    torch.manual_seed(0)

    def check(op, packed, expected):
        x, out = torch.randn(9, packed.inputs) + 0.5, torch.zeros(9, packed.outputs)
        op.bind(x, packed, out).run(StepShape(9))
        torch.testing.assert_close(out.double(), expected(x), rtol=1e-6, atol=1e-6)

    def side_by_side(*names):
        return lambda x: torch.cat([exact_layer(tensors, name, scheme, x) for name in names], 1)

    def gated(names):
        def expected(x):
            gate, up = side_by_side(*names)(x).chunk(2, 1)
            return torch.nn.functional.silu(gate) * up

        return expected

    for layer in plan.model.linears:
        check(runtime.linear, weights.linear(layer), side_by_side(layer.name))
    layers = {layer.name: layer for layer in plan.model.linears}
    qkv = [f"model.layers.0.self_attn.{part}_proj" for part in "qkv"]
    check(runtime.linear, weights.linear(*map(layers.get, qkv)), side_by_side(*qkv))
    mlp = [f"model.layers.0.mlp.{part}_proj" for part in ("gate", "up")]
    check(
        runtime.gated_linear, weights.gated_linear(GATED_LINEAR, *map(layers.get, mlp)), gated(mlp)
    )
    return plan


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_layer_of_a_checkpoint_matches_exact_integers(scheme, device, backend):
    assert_each_layer_is_exact(FIXTURES / scheme, scheme, device, backend)


@pytest.mark.parametrize(("device", "backend"), BACKENDS)
def test_fusing_gate_and_up_changes_neither_scale_and_an_ignored_head_stays_float(
    device, backend, tmp_path
):
    folder = shutil.copytree(FIXTURES / "static-symmetric", tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for part, weight_scale, input_scale in (("gate", 0.1, 0.02), ("up", 0.2, 0.05)):
        tensors[f"model.layers.0.mlp.{part}_proj.weight_scale"] = torch.tensor([weight_scale])
        tensors[f"model.layers.0.mlp.{part}_proj.input_scale"] = torch.tensor([input_scale])
    save_file(tensors, tmp_path / "edited")
    (tmp_path / "edited").replace(folder / "model.safetensors")
    plan = assert_each_layer_is_exact(folder, "static-symmetric", device, backend)
    assert plan.quantization.scheme("lm_head") is None


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_whole_checkpoint_matches_transformers_with_exact_layers(scheme, caplog):
    folder, ids = FIXTURES / scheme, random_prompt(24)["prompt_token_ids"]
    tensors, config = load_file(folder / "model.safetensors"), AutoConfig.from_pretrained(folder)
    del config.quantization_config
    oracle = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    oracle.load_state_dict(tensors, strict=False)
    for name, module in oracle.named_modules():
        if name.endswith("_proj"):
            module.forward = lambda x, name=name: exact_layer(tensors, name, scheme, x).float()
    with torch.no_grad():
        expected = oracle(torch.tensor([ids])).logits[0].log_softmax(-1)
    found = all_logprobs(folder, ids, kv_cache_dtype="float32")
    assert (found - expected).abs().max() < 1e-3
    assert not caplog.records


def test_a_checkpoint_with_a_kv_scheme_gets_an_fp8_cache_with_its_scales():
    folder, ids = FIXTURES / "static-symmetric", random_prompt(24)["prompt_token_ids"]
    plan = plan_model(folder, EngineOptions(device="cpu"))
    weights = weight_loader(folder, open_runtime("cpu"), plan)
    tensors, attention = load_file(folder / "model.safetensors"), "model.layers.1.self_attn"
    assert plan.kv_cache_dtype == "fp8_e4m3"
    assert weights.kv_scales(attention) == tuple(
        tensors[f"{attention}.{kind}_scale"].item() for kind in "kv"
    )
    exact = all_logprobs(folder, ids, kv_cache_dtype="float32")
    assert 0 < divergence(exact, all_logprobs(folder, ids)) < 0.01


def test_the_ignore_list_takes_patterns(tmp_path):
    folder = shutil.copytree(FIXTURES / "dynamic-symmetric", tmp_path / "model")
    tensors = {
        name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()
    }
    for name in (f"model.layers.{layer}.self_attn.k_proj.weight" for layer in range(2)):
        tensors[name] = tensors[name].float() * tensors.pop(f"{name}_scale").float()
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(HexinferError, match=r"k_proj\.weight is float32"):
        LLM(folder, device="cpu")
    scheme = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(
        folder / "config.json", quantization_config=scheme | {"ignore": ["lm_head", "re:.*k_proj$"]}
    )
    ids = random_prompt(24)["prompt_token_ids"]
    assert (
        divergence(all_logprobs(FIXTURES / "dynamic-symmetric", ids), all_logprobs(folder, ids))
        < 1e-3
    )


def test_a_float_head_can_be_quantised_at_load():
    folder, ids = FIXTURES / "dynamic-symmetric", random_prompt(24)["prompt_token_ids"]
    quantised = all_logprobs(folder, ids, quantize_lm_head=True)
    assert 0 < divergence(all_logprobs(folder, ids), quantised) < 1e-3


def test_at_load_w8a8_is_close_to_float32_on_prose():
    ids = AutoTokenizer.from_pretrained(SMOLLM_135M).encode(PROSE)
    expected = oracle_logprobs(SMOLLM_135M, ids)
    found = all_logprobs(SMOLLM_135M, ids, quantization="w8a8")
    assert len(ids) >= 3000
    assert perplexity(found, ids) == pytest.approx(perplexity(expected, ids), rel=0.01)
    assert divergence(expected, found) <= 0.006


@pytest.mark.parametrize("scheme", ["static-asymmetric", "dynamic-symmetric"])
def test_dummy_weights_follow_a_quantised_config(scheme):
    llm = LLM(FIXTURES / scheme, device="cpu", load_format="dummy")
    (result,) = llm.generate(random_prompt(5), SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(result.outputs[0].token_ids) == 3
