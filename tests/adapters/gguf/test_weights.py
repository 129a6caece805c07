"""A file's weights are what the `gguf` package decodes, and its model what transformers ran."""

import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch

from hexinfer import LLM, EngineOptions, HexinferError
from hexinfer.adapters.io.gguf import GGUFModel
from hexinfer.domain import DType
from hexinfer.domain.model.quantization.gguf import SCHEMES, TYPES
from hexinfer.models.loading.encodings import ggml
from hexinfer.models.loading.encodings.stored import StoredLayer
from hexinfer.models.loading.layers import as_floats, read_layer
from hexinfer.models.loading.tensors import TensorReader
from hexinfer.models.registry import built_in_families
from hexinfer.wiring import plan_model
from support.gguf_files import FIXTURES, Type, decoded, llama, random_blocks, read_gguf, write_gguf

EXPECTED = json.loads((FIXTURES / "logprobs.json").read_text())
PROMPT = EXPECTED["prompt"]
SMALL = {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 64, "threads": 1}


def logprobs(path, device="reference", **options):
    with LLM(path, device=device, dtype="float32", **SMALL, **options) as llm:
        return llm.engine.logits(PROMPT).log_softmax(-1)


def read_down(path, name, rows):
    tensors = TensorReader(GGUFModel(str(path)).checkpoint(), DType.FLOAT32)
    layer = StoredLayer(tensors, "model.layers.0.mlp.down_proj", 256, 512, rows)
    return as_floats(read_layer(layer, SCHEMES.get(name))).float().numpy()


@pytest.fixture(scope="module")
def model():
    return llama()


@pytest.mark.parametrize("name", TYPES)
def test_each_type_decodes_to_the_gguf_packages_values(tmp_path, monkeypatch, model, name):
    monkeypatch.setattr(ggml, "_WEIGHTS_AT_ONCE", 50_000)
    metadata, tensors = model
    stored = random_blocks(name, (256, 512), largest=np.inf)
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors | {"blk.0.ffn_down.weight": stored})
    assert np.array_equal(read_down(path, name, slice(3, 250)), gguf.dequantize(*stored)[3:250])


def test_a_scale_that_is_not_finite_is_refused(tmp_path, model):
    metadata, tensors = model
    stored = {"blk.0.ffn_down.weight": (np.full((256, 288), 255, np.uint8), Type.Q4_0)}
    with pytest.raises(HexinferError, match="down_proj has scales that are not finite"):
        read_down(write_gguf(tmp_path / "m.gguf", metadata, tensors | stored), "Q4_0", slice(9))


@pytest.mark.parametrize("tied", [False, True])
def test_types_mix_freely_within_fused_layers_and_over_parts(tmp_path, tied):
    types = ("Q6_K", "Q4_K", "Q5_0", "F16", "IQ2_XS", "Q3_K", "MXFP4", "BF16", "Q4_1")
    metadata, tensors = llama(types, tied=tied)
    floats = write_gguf(tmp_path / "floats.gguf", metadata, decoded(tensors))
    write_gguf(tmp_path / "m.gguf", metadata, tensors, split_max_tensors=5)
    found = logprobs(tmp_path / "m-00002-of-00003.gguf")
    torch.testing.assert_close(found, logprobs(floats), atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", EXPECTED["logprobs"])
def test_llama_cpps_conversion_of_each_family_gives_transformers_logprobs(name, caplog):
    # The CPU kernels round a quantised layer's inputs.
    device = "reference" if name.endswith("mxfp4") else "cpu"
    found = logprobs(FIXTURES / f"{name}.gguf", device)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert found.tolist() == pytest.approx(EXPECTED["logprobs"][name], abs=1e-3)
    assert "does not use" not in caplog.text


def test_every_family_has_a_converted_file():
    """A new one needs a `Conversion`, and a line in scripts/write-gguf-fixtures."""
    not_converted = {
        "idefics3",
        "smolvlm",
        "ministral",
        "qwen3_5",
        "qwen3_5_moe",
    }  # their files are of the text models
    assert set(built_in_families()) - not_converted <= set(EXPECTED["logprobs"])


def test_quantised_experts_and_latent_attention_equal_their_floats(tmp_path):
    metadata, tensors = read_gguf(FIXTURES / "deepseek_v3.gguf")
    for name, floats in decoded(tensors).items():
        if floats.ndim > 1 and floats.shape[-1] % 32 == 0:
            tensors[name] = gguf.quantize(floats, Type.Q5_1), Type.Q5_1
    floats = logprobs(write_gguf(tmp_path / "floats.gguf", metadata, decoded(tensors)))
    halves = [tensors.pop(f"blk.1.ffn_{part}_exps.weight")[0] for part in ("gate", "up")]
    tensors["blk.1.ffn_gate_up_exps.weight"] = np.concatenate(halves, 1), Type.Q5_1
    found = logprobs(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    torch.testing.assert_close(found, floats, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    "name", ["gemma4_text", "gemma4", "qwen3_5_moe_text", "qwen3_next", "lfm2", "nemotron_h"]
)
def test_quantised_tables_experts_and_recurrent_layers_equal_their_floats(tmp_path, name):
    metadata, tensors = read_gguf(FIXTURES / f"{name}.gguf")
    for key, floats in decoded(tensors).items():
        if floats.ndim > 1 and floats.shape[-1] % 32 == 0:
            tensors[key] = gguf.quantize(floats, Type.Q8_0), Type.Q8_0
    floats = logprobs(write_gguf(tmp_path / "floats.gguf", metadata, decoded(tensors)))
    found = logprobs(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    torch.testing.assert_close(found, floats, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("name", "groups"), [("glm4_moe", 1), ("deepseek_v2", 8)])
def test_a_file_with_160_experts_and_no_groups_routes_as_its_own_family(tmp_path, name, groups):
    metadata, tensors = read_gguf(FIXTURES / f"{name}.gguf")
    metadata = {key: value for key, value in metadata.items() if ".expert_group" not in key}
    metadata[f"{metadata['general.architecture']}.expert_count"] = 160
    for key, floats in decoded(tensors).items():
        if "_exps" in key or "gate_inp" in key or "exp_probs" in key:
            tensors[key] = np.resize(floats, (160, *floats.shape[1:]))
    plan = plan_model(write_gguf(tmp_path / "m.gguf", metadata, tensors), profile="h100")
    assert {(each.count, each.groups) for each in plan.model.experts} == {(160, groups)}


def test_an_early_qwen_file_needs_no_width_for_its_experts(tmp_path):
    metadata, tensors = read_gguf(FIXTURES / "qwen2_moe.gguf")
    inner = metadata.pop("qwen2moe.expert_feed_forward_length")
    metadata["qwen2moe.feed_forward_length"] = inner * metadata["qwen2moe.expert_used_count"]
    found = logprobs(write_gguf(tmp_path / "m.gguf", metadata, tensors))
    assert found.equal(logprobs(FIXTURES / "qwen2_moe.gguf"))


def test_the_plan_names_the_types_and_what_widening_costs(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", *llama(["IQ2_XXS"], tied=True))
    plan = plan_model(path, EngineOptions(device="reference"))
    # 2,564 blocks: of 66 bytes, and of 128 with 8 subscales and a float32.
    assert plan.decisions["quantization"].reason == (
        "the file's IQ2_XXS (100%); widening IQ2_XXS to 4-bit codes turns "
        "165.26 KiB into 350.55 KiB"
    )


def test_a_plan_needs_no_torch():
    code = (
        "import sys; from hexinfer.wiring import plan_model\n"
        "plan_model(sys.argv[1], profile='h100')\n"
        "assert not {'torch', 'gguf'} & set(sys.modules)"
    )
    subprocess.check_call([sys.executable, "-c", code, FIXTURES / "llama.gguf"])


def test_only_a_float_file_is_quantised_at_load(tmp_path, model):
    options = EngineOptions(device="reference", quantization="w8a8")
    plan = plan_model(write_gguf(tmp_path / "f.gguf", *llama(["F16"])), options)
    assert (plan.quantization.name, plan.dtype) == ("w8a8", "float16")
    with pytest.raises(HexinferError, match=r"already quantised \(gguf\)"):
        plan_model(write_gguf(tmp_path / "q.gguf", *model), options)
