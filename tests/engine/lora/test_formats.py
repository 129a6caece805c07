"""An adapter for the float model runs on each quantised form of it."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM
from support.gguf_files import decoded, llama, write_gguf
from support.lora import GREEDY, SMALL, save_adapter, save_merged, worst_error
from support.models import oracle_logprobs, random_prompt, save_tiny_model

NAMES = {
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "output_norm": "model.norm",
    "blk.0.attn_norm": "model.layers.0.input_layernorm",
    "blk.0.ffn_norm": "model.layers.0.post_attention_layernorm",
    "blk.0.attn_output": "model.layers.0.self_attn.o_proj",
    **{f"blk.0.attn_{x}": f"model.layers.0.self_attn.{x}_proj" for x in "qkv"},
    **{f"blk.0.ffn_{x}": f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")},
}


def error(model, adapter, merged, **options):
    with LLM(model, enable_lora=True, dtype="float32", **SMALL | options) as llm:
        [result] = llm.generate(random_prompt(20), GREEDY, lora_request=adapter)
    return worst_error(result, lambda tokens: oracle_logprobs(merged, tokens))


def test_a_gguf_file_whose_q_and_k_are_permuted(tmp_path):
    metadata, tensors = llama(("Q6_K", "Q4_K", "Q8_0"))
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1}
    floats = save_tiny_model(tmp_path / "floats", vocab_size=260, rms_norm_eps=1e-5, **shape)
    weights = {}
    for name, values in decoded(tensors).items():
        weight = torch.tensor(values)
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # llama.cpp interleaves the halves
            weight = weight.view(-1, 32, 2, 256).transpose(1, 2).reshape(weight.shape)
        weights[f"{NAMES[name.removesuffix('.weight')]}.weight"] = weight
    save_file(weights, floats / "model.safetensors", {"format": "pt"})
    adapter = save_adapter(tmp_path / "adapter", floats)
    merged = save_merged(tmp_path / "merged", floats, adapter)
    path = write_gguf(tmp_path / "m.gguf", metadata, tensors)
    # The CPU kernels round a quantised layer's inputs.
    assert error(path, adapter, merged, device="reference") < 1e-3
    assert error(path, adapter, merged, device="cpu") < 0.1 * error(path, None, merged)


@pytest.mark.parametrize("quantization", ["w8a8", "w4a8"])
def test_layers_that_are_rotated_and_rescaled_at_load(model_copy, tmp_path, quantization):
    """The base's layers are uneven, and too faint for their rounding to show."""
    weights, random = load_file(model_copy / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, weight in weights.items():
        if "_proj" in name:
            rows, columns = (torch.rand(size, generator=random) + 0.1 for size in weight.shape)
            weight *= 1e-5 * rows[:, None] * columns
    save_file(weights, model_copy / "model.safetensors", {"format": "pt"})
    adapter = save_adapter(tmp_path / "adapter", model_copy)
    merged = save_merged(tmp_path / "merged", model_copy, adapter)
    with LLM(model_copy, enable_lora=True, quantization=quantization, **SMALL) as llm:
        [found] = llm.generate(random_prompt(20), GREEDY, lora_request=adapter)
    # What is left is the rounding of the output head.
    assert worst_error(found, lambda tokens: oracle_logprobs(merged, tokens)) < 0.2
