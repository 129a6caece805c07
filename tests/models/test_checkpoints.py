import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, EngineOptions, HexinferError, SamplingParams
from hexinfer.models import Llama, LlamaVariant
from hexinfer.wiring import build_engine
from support.models import edit_json, oracle_logprobs, random_prompt, save_tiny_model

DOWN = "model.layers.1.mlp.down_proj.weight"


def answer(model, **options):
    params = SamplingParams(temperature=0, max_tokens=5, logprobs=0, ignore_eos=True)
    return LLM(model, device="cpu", **options).generate(random_prompt(9), params)[0].outputs[0]


def edit_tensors(folder, edit):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    save_file(tensors, folder / "model.safetensors")


def test_shards_load_and_a_consolidated_file_beside_them_is_left_alone(tmp_path, caplog):
    whole, sharded = save_tiny_model(tmp_path / "a"), save_tiny_model(tmp_path / "b", shard="200KB")
    (sharded / "consolidated.safetensors").write_bytes(b"not to be opened")
    assert len(list(sharded.glob("model-*.safetensors"))) > 2
    assert answer(sharded) == answer(whole)
    assert not caplog.records


@pytest.mark.parametrize("keep_table", [True, False])
def test_tied_embeddings_load_with_the_head_stored_anyway(tmp_path, caplog, keep_table):
    def store_head(tensors):
        table = (
            tensors["model.embed_tokens.weight"]
            if keep_table
            else tensors.pop("model.embed_tokens.weight")
        )
        tensors["lm_head.weight"] = table.clone()

    folder = save_tiny_model(tmp_path, tie_word_embeddings=True)
    expected, size = answer(folder), LLM(folder, device="cpu").plan.memory.footprint.weights
    edit_tensors(folder, store_head)
    assert answer(folder) == expected
    assert LLM(folder, device="cpu").plan.memory.footprint.weights == size
    assert not caplog.records


def test_a_stored_head_that_differs_from_the_table_is_used_as_transformers_does(tmp_path):
    folder = save_tiny_model(tmp_path)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    expected = oracle_logprobs(folder, random_prompt(9)["prompt_token_ids"])[-1]
    ((token, found),) = answer(folder).logprobs[0].items()
    assert found.logprob == pytest.approx(expected[token].item(), abs=1e-3)


def test_a_tensor_that_nothing_consumes_is_reported_by_name(model_copy, caplog):
    extra = {
        "model.layers.0.mlp.up_proj.bias": torch.ones(168),
        "model.rotary_emb.inv_freq": torch.ones(12),
    }
    edit_tensors(model_copy, lambda tensors: tensors.update(extra))
    answer(model_copy)
    assert "model.layers.0.mlp.up_proj.bias" in caplog.text
    assert "inv_freq" not in caplog.text


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda t: t.pop(DOWN), f"no tensor {DOWN}"),
        (
            lambda t: t.update({DOWN: t[DOWN].T.contiguous()}),
            rf"{DOWN} has shape \[168, 96\].*\[96, 168\]",
        ),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.int8)}), f"{DOWN} is int8"),
        (lambda t: t.update({DOWN: t[DOWN].to(torch.float8_e4m3fn)}), f"{DOWN} is float8"),
    ],
    ids=["missing", "mis-shaped", "int8", "fp8"],
)
def test_a_bad_tensor_is_refused_by_name(model_copy, edit, cause):
    edit_tensors(model_copy, edit)
    with pytest.raises(HexinferError, match=cause):
        LLM(model_copy, device="cpu")


@pytest.mark.parametrize(
    "name", ["model.safetensors", "config.json", "tokenizer.json", "generation_config.json"]
)
@pytest.mark.parametrize("share", [0, 0.9])
def test_a_truncated_file_is_refused_by_name(model_copy, name, share):
    content = (model_copy / name).read_bytes()
    (model_copy / name).write_bytes(content[: int(len(content) * share)])
    with pytest.raises(HexinferError, match=name):
        LLM(model_copy, device="cpu")


def test_a_missing_shard_or_one_outside_the_folder_is_refused(tmp_path):
    folder = save_tiny_model(tmp_path, shard="200KB")
    shard = min(folder.glob("model-*.safetensors"))
    shard.unlink()
    with pytest.raises(HexinferError, match=f"{shard.name} is missing"):
        LLM(folder, device="cpu")
    edit_json(folder / "model.safetensors.index.json", weight_map={DOWN: "../other.safetensors"})
    with pytest.raises(HexinferError, match="outside the model's folder"):
        LLM(folder, device="cpu")


def test_pickled_weights_are_refused_unread(model_copy):
    (model_copy / "model.safetensors").rename(model_copy / "pytorch_model.bin")
    with pytest.raises(
        HexinferError, match=r"pytorch_model\.bin is in a format that hexinfer does not read"
    ):
        LLM(model_copy, device="cpu")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (
            {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"},
            "gpt2, of GPT2LMHeadModel, is not supported.*llama",
        ),
        ({"model_type": "helium"}, 'model_type helium.*set it to "llama"'),
        ({"is_causal": None}, "is_causal"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "does not generate text"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope_type.*axial"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "has no factor"),
        ({"rope_parameters": {"rope_type": "yarn", "factor": 2, "rope_theta": 1}}, "rope_theta"),
        (
            {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "linear", "factor": 2}},
            "partial_rotary_factor",
        ),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"hidden_size": None}, "has no hidden_size"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers must be a whole number"),
        ({"num_key_value_heads": 3}, "must divide"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_config_that_cannot_run_is_refused_before_any_weight_is_read(model_copy, changes, cause):
    (model_copy / "model.safetensors").unlink()
    edit_json(model_copy / "config.json", **changes)
    with pytest.raises(HexinferError, match=cause):
        LLM(model_copy, device="cpu")


def test_a_path_that_is_no_model_is_refused(tmp_path):
    (tmp_path / "weights.bin").touch()
    causes = {
        tmp_path: "has no config.json",
        tmp_path / "none": "no folder",
        tmp_path / "weights.bin": "is a file",
    }
    for path, cause in causes.items():
        with pytest.raises(HexinferError, match=cause):
            LLM(path)


def test_files_saved_on_windows_load(model_copy, tiny_model):
    for path in model_copy.glob("*.json"):
        path.write_text(
            json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n"
        )
    assert answer(model_copy) == answer(tiny_model)


def test_dummy_weights_need_only_a_config_and_follow_the_seed(model_copy):
    for path in model_copy.iterdir():
        if path.name != "config.json":
            path.unlink()
    first, again, other = (answer(model_copy, load_format="dummy", seed=s) for s in (1, 1, 2))
    assert first == again != other


def test_a_caller_can_register_an_architecture(tmp_path):
    folder = save_tiny_model(tmp_path, "qwen2")
    expected = answer(folder).token_ids[:1]
    edit_json(folder / "config.json", architectures=["OursForCausalLM"])
    ours = {"OursForCausalLM": lambda config: Llama(config, LlamaVariant(qkv_bias=True))}
    engine = build_engine(folder, EngineOptions(device="cpu"), architectures=ours)
    engine.add(engine.prepare(random_prompt(9), SamplingParams(temperature=0)))
    assert engine.step()[0].token_ids == expected
