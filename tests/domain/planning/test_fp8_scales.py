"""A checkpoint's KV scales reach the cache, under each name that checkpoints use."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from hexinfer import LLM, SamplingParams
from support.models import edit_json, random_prompt, save_tiny_model

NAMES = {
    "plain": ("k_scale", "v_scale"),
    "projections": ("k_proj.k_scale", "v_proj.v_scale"),
    "fused": ("qkv_proj.k_scale", "qkv_proj.v_scale"),
    "attn": ("attn.k_scale", "attn.v_scale"),
    "one_for_both": ("kv_scale",),
}
ATTENTION = "model.layers.0.self_attn"


@pytest.fixture(scope="module")
def large_kv(tmp_path_factory):
    """One layer whose every key and value is 1024, which fp8 e4m3 holds only with a scale."""
    folder = save_tiny_model(
        tmp_path_factory.mktemp("large_kv"), num_hidden_layers=1, attention_bias=True
    )
    edit_json(folder / "config.json", max_position_embeddings=32)
    tensors = load_file(folder / "model.safetensors")
    for part in "kv":
        tensors[f"{ATTENTION}.{part}_proj.weight"].zero_()
        tensors[f"{ATTENTION}.{part}_proj.bias"].fill_(1024)
    return folder, {name: tensor.clone() for name, tensor in tensors.items()}


def cached(large_kv, monkeypatch, names, device):
    """The first token's key and value, as attention reads them."""
    from hexinfer.models.graph.nodes import attention

    folder, tensors = large_kv
    scales = {f"{ATTENTION}.{name}": torch.tensor(4.0) for name in names}
    save_file(tensors | scales, folder / "model.safetensors")
    caches, make = [], attention.LayerCache
    monkeypatch.setattr(attention, "LayerCache", lambda *a: caches.append(make(*a)) or caches[-1])
    with LLM(folder, device=device, kv_cache_dtype="fp8", max_num_seqs=1, threads=1) as llm:
        llm.generate(random_prompt(1), SamplingParams(max_tokens=1))
        cache = caches[-1]
        return [
            set((cache.planes[name].float() * scale).flatten().tolist()) - {0}
            for name, scale in (("key", cache.key_scale), ("value", cache.value_scale))
        ]


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("names", NAMES.values(), ids=NAMES)
def test_a_scale_of_4_lets_the_cache_hold_1024(large_kv, monkeypatch, names, device):
    assert cached(large_kv, monkeypatch, names, device) == [{1024}, {1024}]


def test_the_default_scale_is_1_and_saturates(large_kv, monkeypatch):
    assert cached(large_kv, monkeypatch, ["k_scale"], "cpu") == [{1024}, {448}]
