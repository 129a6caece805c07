"""A model's folder with one-number tensors, made without transformers."""

import json

import torch
from safetensors.torch import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 320,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}


def save_shards(folder, shards, index="model.safetensors.index.json"):
    """`shards` has the numbers of each file by name. The index names a tensor's last shard."""
    for shard, numbers in shards.items():
        save_file({name: torch.tensor([n]) for name, n in numbers.items()}, folder / shard)
    weight_map = {name: shard for shard, numbers in shards.items() for name in numbers}
    (folder / index).write_text(json.dumps({"weight_map": weight_map}))
    (folder / "config.json").write_text(json.dumps(CONFIG))
