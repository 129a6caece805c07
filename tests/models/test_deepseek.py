"""The models with latent attention: against transformers, against the plan, and what is refused."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.wiring import plan_model
from support.models import edit_json, oracle_logprobs, random_prompt, save_tiny_model

YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
    "mscale": 1.0,
    "mscale_all_dim": 0.707,
}
VARIANTS = {
    "v2-lite": ("deepseek_v2", {"q_lora_rank": None, "rope_parameters": YARN}),
    "v2": (
        "deepseek_v2",
        {
            "topk_method": "group_limited_greedy",
            "routed_scaling_factor": 4.0,
            "attention_bias": True,
            "mlp_bias": True,
        },
    ),
    "v3": ("deepseek_v3", {"rope_parameters": YARN, "rms_norm_eps": 0.01}),
    "v3-stacked": (
        "deepseek_v3",
        {
            "stacked": True,
            "rope_interleave": False,
            "norm_topk_prob": False,
            "n_group": 1,
            "topk_group": 1,
            "n_shared_experts": 0,
        },
    ),
    "youtu": ("youtu", {}),
    "v32": ("deepseek_v32", {"rope_parameters": YARN}),
}
SMALL = {"device": "cpu", "threads": 1, "max_num_batched_tokens": 32, "max_model_len": 128}
GREEDY = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": 3}
# transformers makes empty layers for a model with no shared experts.
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")

# DeepSeek-V3.2's own numbers, with the keys as its config.json spells them.
REAL_V32 = {
    "architectures": ["DeepseekV32ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "n_routed_experts": 256,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "torch_dtype": "bfloat16",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folders = {}

    def save(variant):
        if variant not in folders:
            model_type, settings = VARIANTS[variant]
            folder = tmp_path_factory.mktemp(variant)
            folders[variant] = save_tiny_model(folder, model_type, **settings)
        return folders[variant]

    return save


@pytest.fixture
def copy_of(saved, tmp_path):
    return lambda variant: shutil.copytree(saved(variant), tmp_path / variant)


def prompt_logprobs(model, length=60, **options):
    with LLM(model, **SMALL | options) as llm:
        params = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (result,) = llm.generate(random_prompt(length), params)
    steps = zip(result.prompt_token_ids[1:], result.prompt_logprobs[1:], strict=True)
    return torch.tensor([step[token].logprob for token, step in steps])


def worst_error(model, result):
    answer, prompt = result.outputs[0], result.prompt_token_ids
    expected = oracle_logprobs(model, prompt + answer.token_ids[:-1])
    assert answer.token_ids == expected[len(prompt) - 1 :].argmax(-1).tolist()
    steps = (result.prompt_logprobs or [])[1:] + answer.logprobs
    pairs = zip(steps, expected[-len(steps) :], strict=True)
    errors = [found.logprob - row[token] for step, row in pairs for token, found in step.items()]
    return float(torch.stack(errors).abs().max())


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_chunks_decoding_and_cache_hits_match_transformers(saved, variant, device, caplog):
    """The contexts are three times the top-k, and two sequences share the later steps."""
    model, first = saved(variant), random_prompt(75)
    sibling = {"prompt_token_ids": first["prompt_token_ids"][:50] + list(range(20))}
    with LLM(model, **SMALL | {"device": device}) as llm:
        results = llm.generate(first, SamplingParams(**GREEDY, prompt_logprobs=0))
        results += llm.generate([sibling, random_prompt(21, 1)], SamplingParams(**GREEDY))
    assert [result.num_cached_tokens for result in results] == [0, 48, 0]
    assert "does not use" not in caplog.text
    for result in results:
        assert worst_error(model, result) < 1e-3


def test_sparse_equals_dense_up_to_the_top_k_and_no_further(saved, copy_of):
    dense = copy_of("v32")
    edit_json(dense / "config.json", model_type="deepseek_v3")
    differences = (prompt_logprobs(saved("v32")) - prompt_logprobs(dense)).abs()
    assert differences[:24].max() < 1e-5 and differences[24:].max() > 0.1


def test_a_config_as_deepseek_wrote_it_means_the_same(saved, copy_of):
    old = copy_of("v2-lite")
    scaling = {key: value for key, value in YARN.items() if not key.startswith("rope_")}
    edit_json(
        old / "config.json",
        drop=("rope_parameters", "dtype", "head_dim", "qk_head_dim"),
        rope_theta=500,
        rope_scaling=scaling | {"type": "yarn"},
        torch_dtype="float32",
        scoring_func="softmax",
        moe_layer_freq=1,
    )
    assert prompt_logprobs(old).equal(prompt_logprobs(saved("v2-lite")))


def test_only_the_layer_that_predicts_further_ahead_is_skipped_in_silence(copy_of, caplog):
    path = copy_of("v3") / "model.safetensors"
    extra = {f"model.layers.{layer}.eh_proj.weight": torch.ones(2) for layer in (2, 3)}
    save_file(load_file(path) | extra, path)
    with caplog.at_level(logging.WARNING, "hexinfer"):
        LLM(path.parent, **SMALL).close()
    assert "does not use: model.layers.3.eh_proj.weight. " in caplog.text


@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({"dtype": "float16"}, 0.005),
        ({"dtype": "bfloat16"}, 0.03),
        ({"kv_cache_dtype": "fp8"}, 0.15),
        ({"quantization": "w8a8"}, 0.1),
    ],
    ids=str,
)
def test_narrower_numbers_stay_near_float32(saved, options, most):
    """The median, because rounding may send a token to another expert."""
    exact, found = (prompt_logprobs(saved("v3"), **each) for each in ({}, options))
    assert 0 < (found - exact).abs().median() < most


@pytest.mark.parametrize("variant", ["v2", "youtu", "v32"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_plan_has_the_bytes_of_the_weights_and_the_cache(saved, variant, dtype):
    options = SMALL | {"device": "reference", "dtype": dtype}
    planned = plan_model(saved(variant), EngineOptions(**options))
    with LLM(saved(variant), **options) as llm:
        assert planned.memory.footprint.weights == llm.plan.memory.footprint.weights
    values = 48 + 8 + 16 * (variant == "v32")
    assert planned.kv_bytes_per_token == 2 * values * (4 if dtype == "float32" else 2)


def test_a_quantised_router_is_decoded(copy_of):
    model, name = copy_of("v3"), "model.layers.1.mlp.gate.weight"
    tensors = {key: each.clone() for key, each in load_file(model / "model.safetensors").items()}
    codes = (tensors[name] * 64).to(torch.float8_e4m3fn)
    save_file(tensors | {name: codes.float() / 64}, model / "model.safetensors")
    expected = prompt_logprobs(model)
    quantized = {name: codes, f"{name}_scale": torch.tensor([1 / 64])}
    save_file(tensors | quantized, model / "model.safetensors")
    edit_json(model / "config.json", quantization_config={"quant_method": "fp8"})
    assert prompt_logprobs(model).equal(expected)


def test_the_plan_counts_int8_experts_and_a_float_expansion(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256}
    few = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 4}
    few |= {"vocab_size": 256, "q_lora_rank": 256, "n_routed_experts": 32, "index_n_heads": 32}
    (tmp_path / "config.json").write_text(json.dumps(REAL_V32 | sizes | few))
    options = SMALL | {"quantization": "w8a8", "load_format": "dummy"}
    planned = plan_model(tmp_path, EngineOptions(**options)).memory.footprint
    with LLM(tmp_path, **options) as llm:
        assert planned.weights == llm.plan.memory.footprint.weights


@pytest.mark.parametrize(
    ("variant", "where", "backend", "borrowed"),
    [
        ("v3", {}, "cpu_mla", "none"),
        ("v32", {}, "cpu_mla_sparse", "none"),
        ("youtu", {"attention_backend": "reference_mla"}, "reference_mla", "MLA"),
        (
            "v32",
            {"attention_backend": "reference_mla_sparse"},
            "reference_mla_sparse",
            "sparse MLA",
        ),
        ("v3", {"profile": "h100"}, "triton_mla", "none"),
        ("v32", {"profile": "arc-b580"}, "mla_sparse", "none"),
    ],
)
def test_the_plan_says_what_runs_on_the_reference_ops(saved, variant, where, backend, borrowed):
    options = EngineOptions(attention_backend=where.get("attention_backend", "auto"))
    plan = plan_model(saved(variant), options, profile=where.get("profile")).as_json()
    assert (plan["attention_backend"], plan["reference_ops"]) == (backend, borrowed)


def test_the_real_v32_has_its_published_size_and_a_bounded_indexer(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(REAL_V32))
    with pytest.raises(HexinferError, match=r"1251\.\d+ GiB of weights"):
        plan_model(tmp_path, profile="h200")  # 672 billion parameters of two bytes
    edit_json(tmp_path / "config.json", num_hidden_layers=4)
    short, long = (
        plan_model(tmp_path, EngineOptions(max_model_len=context), profile="h200")
        for context in (1024, 163_840)
    )
    assert long.kv_bytes_per_token == 4 * (512 + 64 + 128) * 2
    grown = long.memory.footprint.overhead - short.memory.footprint.overhead
    assert grown == (256 << 20) - 8192 * 1024 * 4


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        (
            {"quantization_config": {"quant_method": "fp8", "ignored_layers": ["experts.7"]}},
            {},
            "experts.7.gate_proj is quantised differently",
        ),
        ({}, {"kv_cache_dtype": "int8_per_token_head"}, "Run with --kv-cache-dtype bfloat16"),
        ({}, {"kv_cache_dtype": "turboquant_4bit_nc"}, "Run with --kv-cache-dtype bfloat16"),
        ({}, {"enable_prompt_embeds": True}, "Run without --enable-prompt-embeds"),
        ({"scoring_func": "softmax"}, {}, "scoring_func"),
        ({"n_group": 7}, {}, "7 equal groups"),
        ({"num_experts_per_tok": 129}, {}, "cannot take 129 experts"),
        ({"n_routed_experts": 2**40}, {}, "n_routed_experts"),
        ({"qk_rope_head_dim": 63}, {}, "must be even"),
        ({"q_lora_rank": None}, {}, "has no q_lora_rank"),
        ({"mlp_layer_types": ["dense"]}, {}, "mlp_layer_types must call 4 layers"),
    ],
    ids=str,
)
def test_what_is_not_built_is_refused_from_the_config_alone(tmp_path, changes, options, message):
    config = REAL_V32 | {"num_hidden_layers": 4} | changes
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(HexinferError, match=message):
        LLM(tmp_path, device="cpu", **options)
