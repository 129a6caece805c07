"""Run by scripts/write-quantized-checkpoints, where each format's own library is installed.

Beside each checkpoint goes `decoded.json`: a digest of every layer as that library decodes it.
"""

import json
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import edit_json, random_prompt, save_byte_tokenizer, save_tiny_model
from support.quantized import FIXTURES, VOCABULARY, digest

SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 2,
}
# Rows that are longer than the kernels' largest group, and no multiple of it.
LONG = {"hidden_size": 32, "intermediate_size": 288}
ROTARY = {"partial_rotary_factor": 0.5}
DEEPSEEK = {
    "first_k_dense_replace": 0,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 8,
    "qk_rope_head_dim": 16,
    "v_head_dim": 16,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
SAMPLES = [
    {
        "input_ids": random_prompt(48, seed, VOCABULARY)["prompt_token_ids"],
        "attention_mask": [1] * 48,
    }
    for seed in range(16)
]
scratch = tempfile.TemporaryDirectory()


def source(model_type, dtype=torch.bfloat16, **shape):
    folder = save_tiny_model(
        tempfile.mkdtemp(dir=scratch.name), model_type, dtype=dtype, **SHAPE | shape
    )
    save_byte_tokenizer(folder)
    return folder


def layers_of(folder, marker):
    """The tensors of each layer that has this one."""
    layers = defaultdict(dict)
    for name, tensor in load_file(Path(folder) / "model.safetensors").items():
        layer, _, part = name.rpartition(".")
        layers[layer][part] = tensor
    return {name: parts for name, parts in layers.items() if marker in parts}


def keep(name, folder, decoded):
    (target := FIXTURES / name).mkdir(parents=True, exist_ok=True)
    for file in ("config.json", "model.safetensors"):
        shutil.copyfile(Path(folder) / file, target / file)
    edit_json(target / "config.json", drop=["_name_or_path"])
    digests = {layer: digest(weight) for layer, weight in sorted(decoded.items())}
    (target / "decoded.json").write_text(json.dumps(digests, indent=1) + "\n")


def compress(folder, recipe):
    from datasets import Dataset
    from llmcompressor import oneshot

    model = AutoModelForCausalLM.from_pretrained(folder, dtype="auto")
    oneshot(
        model=model,
        processor=AutoTokenizer.from_pretrained(folder),
        recipe=recipe,
        dataset=Dataset.from_list(SAMPLES),
        num_calibration_samples=len(SAMPLES),
        max_seq_length=48,
    )
    model.save_pretrained(saved := folder / "saved", save_compressed=True)
    return model, saved


def llmcompressor():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor.modifiers.quantization import QuantizationModifier

    def group(preset, targets=("Linear",), inputs=None, **weights):
        scheme = preset_name_to_scheme(preset, list(targets)).model_dump()
        scheme["weights"] |= weights
        if inputs:
            scheme["input_activations"] |= inputs
        return scheme

    whole, small = {"group_size": None, "symmetric": False}, {"group_size": 32}
    attention, mlp = ["re:.*self_attn.*_proj"], ["re:.*mlp.*_proj"]
    cases = {
        "w4a16": (source("llama", hidden_size=128), group("W4A16")),
        "w4a16-asymmetric-phi3": (source("phi3", **ROTARY), group("W4A16_ASYM", **small)),
        "w4a16-deepseek": (source("deepseek_v3", **DEEPSEEK), group("W4A16", **small)),
        "w8a16-channel": (
            source("qwen2", torch.float16, **LONG),
            group("W8A16", attention, strategy="channel", group_size=None),
            group("W8A16", mlp, strategy="channel", **whole),
        ),
        "mixed-integers": (
            source("llama", hidden_size=96, intermediate_size=96, tie_word_embeddings=False),
            group("W2A16", ["re:.*q_proj"], strategy="tensor", **whole),
            group("W3A16", ["re:.*k_proj"], group_size=48, symmetric=False),
            group("W5A16", ["re:.*v_proj"], group_size=16),
            group("W6A16", ["re:.*o_proj", "lm_head"], group_size=96, symmetric=False),
            group("W4A8", ["re:.*gate_proj"], symmetric=False, **small),
            group("W8A8", ["re:.*up_proj"], symmetric=False),
            group("W4AFP8", ["re:.*down_proj"], **small),
        ),
        "fp8-tensor-phi3": (source("phi3", **ROTARY), group("FP8")),
        "fp8-channel": (source("qwen2", **LONG), group("FP8_DYNAMIC")),
        "fp8-block": (
            source("qwen3", hidden_size=32, head_dim=8, intermediate_size=288),
            group("FP8_BLOCK", inputs=small),
        ),
        "nvfp4": (source("llama", **LONG), group("NVFP4")),
        "mxfp4": (source("llama"), group("MXFP4")),
    }
    for name, (folder, *groups) in cases.items():
        recipe = QuantizationModifier(
            config_groups={f"group_{n}": each for n, each in enumerate(groups)},
            ignore=[] if name == "mixed-integers" else ["lm_head"],
        )
        model, saved = compress(folder, recipe)
        decoded = {}
        for layer, parts in layers_of(saved, "weight_scale").items():
            scheme = model.get_submodule(layer).quantization_scheme
            if parts["weight_scale"].element_size() > 1:
                parts["weight_scale"] = parts["weight_scale"].float()
            codec = BaseCompressor.get_value_from_registry(scheme.format)
            decoded[layer] = codec.decompress(parts, scheme)["weight"]
        keep(name, saved, decoded)


def activation_order():
    """Later releases of llmcompressor no longer write it."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = {"num_bits": 4, "strategy": "group", "group_size": 32, "actorder": "group"}
    recipe = GPTQModifier(
        config_groups={"all": {"targets": ["Linear"], "weights": weights}},
        ignore=["lm_head"],
        actorder="group",
    )
    model, saved = compress(source("llama"), recipe)
    decoded = {
        layer: PackedQuantizationCompressor().decompress_weight(
            parts | {"weight_scale": parts["weight_scale"].float()},
            model.get_submodule(layer).quantization_scheme.weights,
        )
        for layer, parts in layers_of(saved, "weight_g_idx").items()
    }
    keep("w4a16-ordered", saved, decoded)


def autoawq():
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    for name, folder, floats in (
        ("awq", source("llama", torch.float16, attention_bias=True), ["self_attn.k_proj"]),
        ("awq-phi3", source("phi3", torch.float16), None),
    ):
        model = AutoAWQForCausalLM.from_pretrained(str(folder), device_map="cpu")
        model.quantize(
            AutoTokenizer.from_pretrained(folder),
            {"q_group_size": 32, "version": "GEMM", "modules_to_not_convert": floats},
            calib_data=[each["input_ids"] for each in SAMPLES],
            max_calib_seq_len=48,
            apply_clip=False,
        )
        model.save_quantized(str(saved := folder / "saved"))
        decoded = {
            layer: dequantize_gemm(each["qweight"], each["qzeros"], each["scales"].float(), 4, 32).T
            for layer, each in layers_of(saved, "qweight").items()
        }
        keep(name, saved, decoded)


def gptqmodel():
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    rules = {
        r"-:.*\.k_proj": {},
        r"+:.*\.v_proj": {"bits": 8, "group_size": -1},
        r"+:.*\.o_proj": {"bits": 3},
        r"+:.*\.(gate|down)_proj": {"bits": 2},
    }
    ordered = {"desc_act": True}
    for name, model_type, settings in (
        ("gptq", "qwen2", {}),
        ("gptq-ordered-phi3", "phi3", ordered),
        ("gptq-mixed", "llama", {"sym": False, "dynamic": rules, **ordered}),
        ("gptq-v2", "llama", {"sym": False, "dynamic": rules, "format": "gptq_v2"}),
    ):
        folder = source(model_type, torch.float16)
        config = QuantizeConfig(
            bits=4, group_size=32, act_group_aware=False, offload_to_disk=False, **settings
        )
        model = GPTQModel.load(str(folder), config, device="cpu")
        model.quantize(SAMPLES, backend=BACKEND.TORCH)
        model.save(str(saved := folder / "saved"))
        loaded = GPTQModel.load(str(saved), device="cpu", backend=BACKEND.TORCH).model
        decoded = {}
        for layer, parts in layers_of(saved, "qweight").items():
            module = loaded.get_submodule(layer)
            module.scales = parts["scales"].float()
            decoded[layer] = module.dequantize_weight().T
        keep(name, saved, decoded)


def transformers():
    """It quantises a whole model only on a GPU, so its converters are given each layer."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    indexer = {"index_n_heads": 20, "index_head_dim": 16, "index_topk": 64}
    for name, folder, settings in (
        ("fp8-deepseek", source("deepseek_v32", **DEEPSEEK, **indexer), {}),
        ("fp8-exponents", source("llama"), {"scale_fmt": "ue8m0"}),
        ("fp8-tensor", source("mistral"), {"weight_block_size": None}),
    ):
        config = FineGrainedFP8Config(**{"weight_block_size": (16, 32)} | settings)
        owner = SimpleNamespace(quantization_config=config)
        tensors = load_file(folder / "model.safetensors")
        linears = {key: each for key, each in tensors.items() if "_proj" in key or ".w" in key[:-7]}
        save_file(tensors | Fp8Quantize(owner).convert(linears), folder / "quantized")
        (folder / "quantized").replace(folder / "model.safetensors")
        edit_json(folder / "config.json", quantization_config=config.to_dict())
        decoded = {
            layer: Fp8Dequantize(owner)._dequantize_one(
                parts["weight"], parts["weight_scale_inv"], torch.float32
            )
            for layer, parts in layers_of(folder, "weight_scale_inv").items()
        }
        keep(name, folder, decoded)


if __name__ == "__main__":
    for writer in sys.argv[1:]:
        globals()[writer]()
