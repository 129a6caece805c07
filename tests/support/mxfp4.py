"""A tiny gpt-oss in the form that it is published in."""

import json

import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

QUANTIZATION = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"],
}


def save_in_mxfp4(model, folder):
    """Saves random codes, and gives the model's experts what transformers decodes them to."""
    tensors, random = {}, torch.Generator().manual_seed(0)
    for name in model.names:
        tensor = model.read(name, (), None)
        if not name.endswith("_proj"):
            tensors[name] = tensor.copy_(tensor.bfloat16()).bfloat16()
            continue
        count, inputs, outputs = tensor.shape
        shape = (count, outputs, inputs // 32)
        blocks = torch.randint(256, (*shape, 16), dtype=torch.uint8, generator=random)
        scales = torch.randint(121, 125, shape, dtype=torch.uint8, generator=random)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        tensor.copy_(convert_moe_packed_tensors(blocks, scales))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = {key: value for key, value in model.config().items() if key != "dtype"}
    config |= {"architectures": ["GptOssForCausalLM"], "quantization_config": QUANTIZATION}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
