"""Grouped and FP8 safetensors, as each format's own library wrote them, and at load."""

import functools
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.adapters.io.huggingface import HuggingFaceModel
from hexinfer.domain import DType, Fields
from hexinfer.domain.model.quantization.config import read_quantization
from hexinfer.models.loading.encodings.stored import StoredLayer
from hexinfer.models.loading.layers import as_floats, as_stored, read_layer
from hexinfer.models.loading.tensors import TensorReader
from hexinfer.wiring import plan_model
from support.models import edit_json, oracle_logprobs, random_prompt, save_tiny_model
from support.quantized import FIXTURES, VOCABULARY, digest
from support.ranks import threaded_llm

NAMES = sorted(folder.name for folder in FIXTURES.iterdir())
IDS = random_prompt(24, vocabulary=VOCABULARY)["prompt_token_ids"]
MLP = "model.layers.0.mlp"


def logprobs(folder, device="cpu", **options):
    with LLM(folder, device=device, dtype="float32", threads=1, **options) as llm:
        return llm.engine.logits(IDS).log_softmax(-1)


@functools.cache
def digests(name):
    return json.loads((FIXTURES / name / "decoded.json").read_text())


@functools.cache
def decoded(name, rows=range(0)):
    """Each quantised layer, or these rows of it."""
    model = plan_model(FIXTURES / name, EngineOptions(device="reference")).model
    tensors = TensorReader(HuggingFaceModel(str(FIXTURES / name)).checkpoint(), DType.FLOAT32)
    shapes = {
        layer.name: (layer.stacked[1] if layer.stacked else layer.outputs, layer.inputs)
        for layer in (as_stored(each, tensors) for each in (*model.linears, model.head))
    }
    shapes["model.layers.0.self_attn.kv_b_proj"] = getattr(model.attention[0], "expansion_shape", 0)
    wanted = slice(rows.start, rows.stop or None)
    return {
        layer: as_floats(
            read_layer(
                StoredLayer(tensors, layer, *shapes[layer], wanted),
                model.quantization.scheme(layer),
            )
        )
        for layer in digests(name)
    }


def edited(name, folder, change=lambda tensors: None, **settings):
    folder = shutil.copytree(FIXTURES / name, folder / name)
    tensors = load_file(FIXTURES / name / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_json(folder / "config.json", quantization_config=config | settings)
    return folder


@pytest.mark.parametrize("name", NAMES)
def test_every_weight_equals_its_own_librarys_decoding(name):
    assert digests(name)
    for layer, expected in digests(name).items():
        weight = decoded(name)[layer]
        assert digest(weight.to(getattr(torch, expected.split()[0]))) == expected, layer
        assert decoded(name, range(3, 13))[layer].equal(weight[3:13])


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_matches_transformers_on_the_decoded_weights(name, tmp_path, caplog):
    def widen(tensors):
        for key in list(tensors):
            layer, _, part = key.rpartition(".")
            if layer in digests(name) and part != "bias":
                del tensors[key]
        tensors |= {f"{layer}.weight": each.contiguous() for layer, each in decoded(name).items()}
        if name == "gptq-ordered-phi3":
            halves = [tensors.pop(f"{MLP}.{half}_proj.weight") for half in ("gate", "up")]
            tensors[f"{MLP}.gate_up_proj.weight"] = torch.cat(halves)

    floats = edited(name, tmp_path, widen)
    edit_json(floats / "config.json", drop=["quantization_config"])
    expected = oracle_logprobs(floats, IDS)
    assert (logprobs(FIXTURES / name, "reference") - expected).abs().max() < 1e-4
    # The CPU's kernels round their inputs to int8.
    assert (logprobs(FIXTURES / name) - expected).abs().median() < 0.02 * expected.std()
    assert not [record for record in caplog.records if record.name == "hexinfer"]


@pytest.mark.parametrize(
    "name", ["w4a16-asymmetric-phi3", "mixed-integers", "fp8-block", "nvfp4", "awq", "gptq-mixed"]
)
def test_two_ranks_give_one_ranks_bits(name):
    with threaded_llm(FIXTURES / name, 2, dtype="float32") as llm:
        assert llm.engine.logits(IDS).log_softmax(-1).equal(logprobs(FIXTURES / name))


@pytest.mark.parametrize("name", ["fp8-deepseek", "w4a16-deepseek"])
def test_two_ranks_share_latent_heads_and_whole_experts(name):
    with threaded_llm(FIXTURES / name, 2, dtype="float32", enable_expert_parallel=True) as llm:
        found = llm.engine.logits(IDS).log_softmax(-1)
    assert (found - logprobs(FIXTURES / name)).abs().max() < 1e-3


@pytest.mark.parametrize(
    "name", ["w4a16", "mixed-integers", "fp8-deepseek", "nvfp4", "mxfp4", "awq", "gptq-mixed"]
)
def test_dummy_weights_need_only_the_config(name, tmp_path):
    shutil.copy(FIXTURES / name / "config.json", tmp_path)
    found = logprobs(tmp_path, load_format="dummy")
    assert found.isfinite().all()
    assert found.std() > 0.01


@pytest.mark.parametrize("tied", [False, True], ids=["own-head", "tied"])
@pytest.mark.parametrize(("method", "most"), [("w4a8", 0.25), ("fp8", 0.1)])
def test_quantising_at_load_stays_near_the_floats_on_any_ranks(method, most, tied, tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2", tie_word_embeddings=tied)
    exact, found = logprobs(folder), logprobs(folder, quantization=method)
    assert 0 < (found - exact).abs().median() < most * exact.std()
    with threaded_llm(folder, 2, dtype="float32", quantization=method) as llm:
        assert llm.engine.logits(IDS).log_softmax(-1).equal(found)
    assert logprobs(folder, quantization=method, load_format="dummy").isfinite().all()


def test_w4a8_costs_no_more_where_some_channels_are_large(tmp_path):
    """The same function, with large inputs and short columns as a trained model has them."""
    folder = save_tiny_model(tmp_path)
    exact = logprobs(folder)
    usual = (logprobs(folder, quantization="w4a8") - exact).square().mean()
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if "layernorm" in name:
            tensor[::16] *= 16
        if "up_proj" in name:
            tensor[::16] *= 16
        if any(f"{kind}_proj" in name for kind in ("q", "k", "v", "gate", "up", "down")):
            tensor[:, ::16] /= 16
    save_file(tensors, folder / "model.safetensors")
    assert logprobs(folder).allclose(exact, atol=1e-4)
    assert (logprobs(folder, quantization="w4a8") - exact).square().mean() < 2 * usual


def compressed(storage, **weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": {"g": group}}


def shaped(folder, settings):
    """A config alone. Its layers are wide enough that padding and norms count for little."""
    config = {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": 512,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "max_position_embeddings": 64,
        "tie_word_embeddings": True,
    }
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return folder


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        (None, "w4a8"),
        (None, "fp8"),
        ({"quant_method": "awq"}, "awq_marlin"),
        ({"quant_method": "gptq", "bits": 3, "desc_act": True}, None),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
    ],
    ids=str,
)
def test_the_plan_foretells_the_weights_size(settings, method, tmp_path):
    options = {"device": "cpu", "quantization": method, "load_format": "dummy"}
    planned = plan_model(shaped(tmp_path, settings), EngineOptions(**options))
    with LLM(tmp_path, threads=1, **options) as llm:
        loaded = llm.engine.plan.memory.footprint.weights
    assert planned.memory.footprint.weights == pytest.approx(loaded, rel=0.03)


def test_minimaxs_spelling_of_fp8_with_no_dtype_plans_in_bfloat16(tmp_path):
    settings = {"quant_method": "fp8", "fmt": "float8_e4m3fn", "weight_block_size": [128, 128]}
    edit_json(shaped(tmp_path, settings) / "config.json", drop=["dtype"])
    plan = plan_model(tmp_path, profile="h100")
    assert (plan.quantization.name, plan.dtype, plan.kv_cache_dtype) == ("fp8", *["bfloat16"] * 2)


@pytest.mark.parametrize("stored", ["float16", "float32"])
def test_with_no_dtype_named_it_is_that_of_the_stored_floats(stored, tmp_path):
    def convert(tensors):
        table = "model.embed_tokens.weight"
        tensors[table] = tensors[table].to(getattr(torch, stored))

    folder = edited("gptq", tmp_path, convert)
    edit_json(folder / "config.json", drop=["dtype", "torch_dtype"])
    assert plan_model(folder, profile="h100").dtype == stored


def test_a_flag_for_another_stored_format_is_refused():
    assert plan_model(FIXTURES / "gptq", EngineOptions(quantization="gptq_marlin"))
    with pytest.raises(HexinferError, match="is gptq, and not awq"):
        plan_model(FIXTURES / "gptq", EngineOptions(quantization="awq"))


def test_planning_imports_no_torch():
    code = (
        "import sys; from hexinfer import EngineOptions; from hexinfer.wiring import plan_model\n"
        "for folder in sys.argv[1:]: plan_model(folder, EngineOptions(), profile='h100')\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, *FIXTURES.iterdir()], check=True)


def test_autofp8s_names_and_autogptqs_zero_biases_change_nothing(tmp_path, caplog):
    def rename(tensors):
        for layer in digests("fp8-tensor"):
            tensors[f"{layer}.weight_scale"] = tensors.pop(f"{layer}.weight_scale_inv").squeeze()
            tensors[f"{layer}.input_scale"] = torch.tensor(0.1)

    def add_bias(tensors):
        tensors[f"{MLP}.down_proj.bias"] = torch.zeros(64)

    static = {"activation_scheme": "static", "kv_cache_scheme": "static"}
    for name, change, settings in (("fp8-tensor", rename, static), ("gptq", add_bias, {})):
        assert logprobs(edited(name, tmp_path, change, **settings)).equal(logprobs(FIXTURES / name))
    assert not caplog.records


@pytest.mark.parametrize(
    ("module", "floats"),
    [
        ("mlp.gate", []),
        ("model.layers.1", ["1.mlp.gate_proj"]),
        ("model.layers.*.mlp", ["1.mlp.gate_proj", "11.mlp.gate_proj"]),
        ("self_attn", ["2.self_attn.q_proj"]),
    ],
)
def test_modules_to_not_convert_are_whole_parts_of_a_name(module, floats):
    settings = {"quant_method": "fp8", "modules_to_not_convert": [module]}
    schemes = read_quantization(Fields(settings, "config.json"))
    layers = ["1.mlp.gate_proj", "11.mlp.gate_proj", "2.self_attn.q_proj"]
    assert [each for each in layers if not schemes.scheme(f"model.layers.{each}")] == floats


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "awq", "version": "GEMV"}, "version must be one of gemm"),
        ({"quant_method": "awq", "bits": 8}, "bits must be 4"),
        ({"quant_method": "gptq", "bits": 5}, "bits must be 2, 3, 4 or 8"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 24}, "group_size must be a multiple"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format"),
        ({"quant_method": "gptq", "bits": 4, "rotation": "hadamard"}, "rotation must be left out"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"-:(": {}}}, "bad pattern"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt must be one of e4m3"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size must list"),
        (compressed("pack-quantized", num_bits=7, group_size=128), "int7 per group weights"),
        (compressed("dense", num_bits=4, group_size=128), "stored as dense"),
        (compressed("mxfp8-quantized", type="float", group_size=32), "stored as mxfp8"),
        (compressed("float-quantized", type="float", symmetric=False), "asymmetric float8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_scheme_that_cannot_run_is_refused_with_no_weights(settings, cause, tmp_path):
    with pytest.raises(HexinferError, match=cause):
        plan_model(shaped(tmp_path, settings))


def filled(key, value):
    return lambda tensors: tensors.update({key: torch.full_like(tensors[key], value)})


@pytest.mark.parametrize(
    ("name", "change", "settings", "cause"),
    [
        ("awq", len, {"group_size": 16}, r"qzeros has shape \[2, 8\].*\[4, 8\]"),
        ("gptq", len, {"checkpoint_format": "gptq_v2"}, "qzeros are not all 8"),
        ("gptq", filled(f"{MLP}.up_proj.g_idx", 0), {}, "g_idx does not put 32 inputs"),
        ("gptq", filled(f"{MLP}.up_proj.scales", torch.inf), {}, "scales is not finite"),
        ("w4a16-ordered", lambda each: each.pop(f"{MLP}.up_proj.weight_g_idx"), {}, "no tensor"),
        ("fp8-channel", lambda each: each.pop(f"{MLP}.up_proj.weight_scale"), {}, "is float8"),
        ("mixed-integers", filled(f"{MLP}.gate_proj.weight", 8), {}, "does not fit in 4 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tensors_that_contradict_the_config_are_refused(name, change, settings, cause, tmp_path):
    with pytest.raises(HexinferError, match=cause):
        logprobs(edited(name, tmp_path, change, **settings))
