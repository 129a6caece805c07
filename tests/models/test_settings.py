"""Settings that span the config and something else. Each family's own are in test_families.py."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, HexinferError, SamplingParams
from hexinfer.domain import Fields
from hexinfer.domain.model.quantization.config import read_quantization
from hexinfer.models import Llama, LlamaVariant
from hexinfer.models.registry import built_in_families
from hexinfer.testing.oracles.transformers import TinyModel, tiny_config
from support.families import contract
from support.models import edit_json, oracle_logprobs, random_prompt, save_tiny_model
from support.planning import LLAMA_8B, plan_on


def distance(folder, length=40, **options):
    prompt = random_prompt(length)
    ids = prompt["prompt_token_ids"]
    with LLM(folder, **options) as llm:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    found = [
        step[token].logprob for token, step in zip(ids[1:], result.prompt_logprobs[1:], strict=True)
    ]
    return (
        (torch.tensor(found) - oracle_logprobs(folder, ids)[range(length - 1), ids[1:]]).abs().max()
    )


@pytest.fixture
def granite(tmp_path):
    return contract("granite").tiny_model(tmp_path).save(tmp_path)


def test_the_model_type_decides_over_the_class_name(granite):
    edit_json(granite / "config.json", architectures=["LlamaForCausalLM"])
    assert distance(granite) < 1e-3


def test_a_llama_variant_refuses_settings_that_llama_lacks(granite):
    def load(**variant):
        return LLM(
            granite,
            architectures={"GraniteForCausalLM": lambda c: Llama(c, LlamaVariant(**variant))},
        )

    with pytest.raises(HexinferError, match="attention_multiplier is not a setting"):
        load()
    factors = ("attention_multiplier", "embedding_multiplier", "residual_multiplier")
    with pytest.raises(HexinferError, match="logits_scaling is not a setting"):
        load(ignores=factors)
    load(ignores=(*factors, "logits_scaling")).close()


@pytest.mark.parametrize(
    ("model_type", "cause"),
    [
        *((name, "is no Llama variant") for name in ("ernie4_5", "gemma", "helium")),
        *((name, "does not use: model.layers.0") for name in ("hunyuan_v1_dense", "qwen2")),
    ],
)
def test_a_llama_variant_refuses_a_model_whose_layers_differ(tmp_path, model_type, cause):
    model = TinyModel(tiny_config(model_type, {"architectures": ["Other"]}), tmp_path)
    with pytest.raises(HexinferError, match=cause):
        LLM(model, architectures={"Other": Llama})


def test_architectures_are_not_keyed_by_model_type(tiny_model):
    with pytest.raises(HexinferError, match="keyed by class name"):
        LLM(tiny_model, architectures={"llama": Llama})


def test_a_multimodal_config_that_is_silent_on_tying_follows_its_text_model():
    families = built_in_families()
    for model_type, text, tied in (("mistral3", LLAMA_8B, False), ("gemma3", {}, True)):
        text = {key: value for key, value in text.items() if key != "model_type"}
        config = Fields({"model_type": model_type, "text_config": text}, "config.json")
        assert families[model_type](config).spec.tied_embeddings is tied


def test_gemma_never_computes_in_float16():
    config = Fields({"model_type": "gemma2", "dtype": "float16"}, "config.json")
    model = built_in_families()["gemma2"](config).spec
    assert plan_on("h100", model).dtype == "bfloat16"
    with pytest.raises(HexinferError, match=r"overflow float16\. Run with --dtype bfloat16"):
        plan_on("h100", model, dtype="float16")


def test_linear_scaling_lengthens_the_context(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}
    folder = save_tiny_model(tmp_path, max_position_embeddings=64, rope_parameters=rope)
    assert distance(folder, 255, max_model_len=256) < 1e-3


def test_one_rope_is_not_taken_from_settings_by_layer_type(tmp_path):
    folder = contract("olmo3").tiny_model(tmp_path).save(tmp_path)
    with pytest.raises(HexinferError, match="rope_parameters cannot go by layer type"):
        LLM(folder, architectures={"Olmo3ForCausalLM": Llama})


@pytest.mark.parametrize("kv_dtype", ["fp8", "int8_per_token_head", "turboquant_4bit_nc"])
def test_a_small_cache_is_refused_for_keys_that_are_mostly_bias(tmp_path, kv_dtype):
    folder = save_tiny_model(tmp_path, "qwen2")
    LLM(folder, kv_cache_dtype=kv_dtype).close()
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.1.self_attn.k_proj.bias"][-4:] = 100
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors"
    )
    with pytest.raises(
        HexinferError, match=r"layers.1.self_attn.k_proj.bias.*--kv-cache-dtype float32"
    ):
        LLM(folder, kv_cache_dtype=kv_dtype)
    assert distance(folder) < 1e-3


def quantization(*groups, **more):
    """Each group is its targets, and whether its inputs are symmetric."""
    weights = {"num_bits": 8, "type": "int", "strategy": "channel"}
    inputs = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
    listed = {
        f"group_{n}": {
            "targets": targets,
            "weights": weights,
            "input_activations": inputs | {"symmetric": symmetric},
        }
        for n, (targets, symmetric) in enumerate(groups)
    }
    return {"quant_method": "compressed-tensors", "config_groups": listed, **more}


@pytest.mark.parametrize(
    "groups",
    [
        [(["Linear"], True), (["re:.*q_proj"], False)],
        [(["re:.*q_proj"], True), (["layers.0.q_proj"], False)],
        [(["re:layers.*"], True), (["re:.*q_proj"], False)],
        [(["Linear"], True), (["Linear"], False)],
        [(["re:.*q_proj"], True), (["Linear", "layers.0.q_proj"], False)],
    ],
    ids=["pattern-over-class", "name-over-pattern", "alphabetical", "last-group", "by-target"],
)
def test_overlapping_targets_are_chosen_as_compressed_tensors_does(groups):
    schemes = read_quantization(Fields(quantization(*groups), "config.json"))
    assert not schemes.scheme("layers.0.q_proj").symmetric


@pytest.mark.parametrize("prefix", ["model.language_model", "language_model.model"])
def test_a_multimodal_checkpoints_schemes_go_by_its_own_names(prefix):
    ignore = ["lm_head", f"{prefix}.layers.1.mlp.up_proj"]
    config = {
        "model_type": "gemma3",
        "quantization_config": quantization((["Linear"], True), ignore=ignore),
    }
    schemes = built_in_families()["gemma3"](Fields(config, "config.json")).spec.quantization
    layers = ("lm_head", "model.layers.1.mlp.up_proj", "model.layers.0.mlp.up_proj")
    assert [bool(schemes.scheme(layer)) for layer in layers] == [False, False, True]


def test_gemma_falls_back_to_float32_where_there_is_no_bfloat16():
    config = {"model_type": "gemma3_text", "dtype": "bfloat16", "num_hidden_layers": 2}
    gemma = built_in_families()["gemma3_text"](Fields(config, "config.json")).spec
    assert plan_on("t4", gemma).dtype == "float32"


def test_soft_capped_scores_go_to_a_backend_that_has_them():
    gemma = built_in_families()["gemma2"](
        Fields({"model_type": "gemma2", "dtype": "bfloat16"}, "config.json")
    )
    plan = plan_on("max-1550", gemma.spec)
    assert plan.attention_backend == "triton_attn"
    assert "flash_attn lacks soft-capped scores" in " ".join(plan.notes)


@pytest.mark.parametrize("model_type", ["gemma3_text", "granite"])
def test_prompt_embeddings_enter_where_transformers_takes_them(tmp_path, model_type):
    """Gemma's come scaled, and Granite scales them itself."""
    from transformers import AutoModelForCausalLM

    folder = contract(model_type).tiny_model(tmp_path).save(tmp_path)
    rows = torch.randn(9, 64, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder)(inputs_embeds=rows[None]).logits
    with LLM(folder, enable_prompt_embeds=True) as llm:
        [result] = llm.generate({"prompt_embeds": rows}, SamplingParams(max_tokens=1, logprobs=3))
    for token, found in result.outputs[0].logprobs[0].items():
        assert found.logprob == pytest.approx(
            expected[0, -1].log_softmax(0)[token].item(), abs=1e-3
        )
