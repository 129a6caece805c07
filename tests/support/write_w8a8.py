"""Run by scripts/write-w8a8-checkpoints, where llmcompressor is installed."""

import tempfile
from pathlib import Path

import torch
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.models import random_prompt, save_byte_tokenizer, save_tiny_model

FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
# The weights' strategy; whether activations are dynamic, and symmetric; the KV scheme.
TINY = {
    "dynamic-symmetric": ("channel", True, True, None),
    "dynamic-asymmetric": ("tensor", True, False, None),
    "static-symmetric": ("tensor", False, True, FP8_CACHE),
    "static-asymmetric": ("channel", False, False, None),
}


def write(source, target, strategy, dynamic, symmetric, cache):
    int8 = {"num_bits": 8, "type": "int"}
    inputs = {"strategy": "token" if dynamic else "tensor", "dynamic": dynamic}
    group = {
        "targets": ["Linear"],
        "weights": int8 | {"strategy": strategy, "symmetric": True},
        "input_activations": int8 | inputs | {"symmetric": symmetric},
    }
    model = AutoModelForCausalLM.from_pretrained(source, dtype="auto")
    tokenizer = AutoTokenizer.from_pretrained(source)
    calibration = {}
    if not dynamic:
        from datasets import Dataset

        ids = [random_prompt(48, seed)["prompt_token_ids"] for seed in range(8)]
        samples = Dataset.from_dict({"input_ids": ids, "attention_mask": [[1] * 48] * 8})
        calibration = {"dataset": samples, "num_calibration_samples": 8, "max_seq_length": 48}
    recipe = QuantizationModifier(
        config_groups={"all": group}, ignore=["lm_head"], kv_cache_scheme=cache
    )
    oneshot(model=model, processor=tokenizer, recipe=recipe, **calibration)
    model.save_pretrained(target, save_compressed=True)


shape = {"hidden_size": 48, "intermediate_size": 72, "tie_word_embeddings": True}
with tempfile.TemporaryDirectory() as source:
    save_byte_tokenizer(save_tiny_model(source, "qwen2", dtype=torch.bfloat16, **shape))
    for name, scheme in TINY.items():
        write(source, Path("tests/data/llmcompressor") / name, *scheme)
