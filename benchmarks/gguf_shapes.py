"""Models' shapes, with the settings and tensor names that llama.cpp's converter gives them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# A matrix is given by its sizes, and anything else by its values.
Tensors = dict[str, tuple[int, ...] | np.ndarray]
VOCABULARY = 32_768


class Shape(NamedTuple):
    architecture: str
    settings: dict[str, object]
    outer: Tensors
    layers: Sequence[Tensors]


def norms(size: int, *stems: str) -> Tensors:
    return {f"{stem}_norm.weight": np.ones(size, np.float32) for stem in stems}


def tables(vocabulary: int, hidden: int, *, tied: bool) -> Tensors:
    names = ("token_embd.weight",) if tied else ("token_embd.weight", "output.weight")
    return dict.fromkeys(names, (vocabulary, hidden)) | norms(hidden, "output")


def attention(hidden: int, heads: int, kv_heads: int, size: int) -> Tensors:
    return {
        "attn_q.weight": (heads * size, hidden),
        "attn_k.weight": (kv_heads * size, hidden),
        "attn_v.weight": (kv_heads * size, hidden),
        "attn_output.weight": (hidden, heads * size),
    }


def mlp(hidden: int, inner: int, experts: int = 0) -> Tensors:
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    return {
        f"ffn_gate{suffix}.weight": (*stack, inner, hidden),
        f"ffn_up{suffix}.weight": (*stack, inner, hidden),
        f"ffn_down{suffix}.weight": (*stack, hidden, inner),
    }


def usual(hidden: int, inner: int, heads: int, kv_heads: int, size: int) -> dict[str, object]:
    return {
        "context_length": 8192,
        "embedding_length": hidden,
        "feed_forward_length": inner,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": size,
    }


def llama_3b() -> Shape:
    """Llama-3.2-3B."""
    hidden, inner, heads = 3072, 8192, (24, 8, 128)
    layer = attention(hidden, *heads) | mlp(hidden, inner) | norms(hidden, "attn", "ffn")
    outer = tables(128_256, hidden, tied=True)
    return Shape("llama", usual(hidden, inner, *heads), outer, [layer] * 28)


def moe() -> Shape:
    """Four layers of Qwen3-30B-A3B."""
    hidden, inner, heads, experts = 2048, 768, (32, 4, 128), 128
    settings = usual(hidden, inner, *heads) | {
        "expert_count": experts,
        "expert_used_count": 8,
        "expert_feed_forward_length": inner,
    }
    layer = attention(hidden, *heads) | mlp(hidden, inner, experts)
    layer |= norms(hidden, "attn", "ffn") | norms(128, "attn_q", "attn_k")
    layer["ffn_gate_inp.weight"] = (experts, hidden)
    return Shape("qwen3moe", settings, tables(VOCABULARY, hidden, tied=False), [layer] * 4)


def hybrid() -> Shape:
    """Qwen3.5's three layers of the delta rule to one of attention, twice."""
    hidden, inner, heads = 2048, 6144, (8, 2, 256)
    key_heads, value_heads, size, taps = 16, 32, 128, 4
    keys, values = key_heads * size, value_heads * size
    settings = usual(hidden, inner, *heads) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "full_attention_interval": 4,
        "ssm.conv_kernel": taps,
        "ssm.state_size": size,
        "ssm.group_count": key_heads,
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": values,
    }
    common = mlp(hidden, inner) | norms(hidden, "attn", "post_attention")
    full = common | attention(hidden, *heads) | norms(256, "attn_q", "attn_k")
    full["attn_q.weight"] = (2 * 8 * 256, hidden)  # with the gates
    delta = common | norms(size, "ssm")
    delta |= {
        "attn_qkv_gate.weight": (2 * keys + 2 * values, hidden),
        "ssm_beta_alpha.weight": (2 * value_heads, hidden),
        "ssm_conv1d.weight": (2 * keys + values, taps),
        "ssm_a": -np.linspace(0.5, 16, value_heads, dtype=np.float32),
        "ssm_dt.bias": np.ones(value_heads, np.float32),
        "ssm_out.weight": (hidden, values),
    }
    outer = tables(VOCABULARY, hidden, tied=False)
    return Shape("qwen35", settings, outer, [delta, delta, delta, full] * 2)


def windowed() -> Shape:
    """Gemma 4's five windowed layers to one global, twice, with its per-layer embeddings."""
    hidden, inner, per_layer, slides = 1536, 6144, 256, ([True] * 5 + [False]) * 2
    settings = usual(hidden, inner, 8, 4, 512) | {
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": 0,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count_swa": 256,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        "embedding_length_per_layer_input": per_layer,
    }
    outer = tables(VOCABULARY, hidden, tied=True) | norms(per_layer, "per_layer_proj")
    outer |= {
        "per_layer_token_embd.weight": (VOCABULARY, len(slides) * per_layer),
        "per_layer_model_proj.weight": (len(slides) * per_layer, hidden),
        # A global layer rotates only a quarter of each head.
        "rope_freqs.weight": np.array([1] * 64 + [1e30] * 192, np.float32),
    }
    common = mlp(hidden, inner) | norms(hidden, "attn", "post_attention", "ffn", "post_ffw", "post")
    common |= {
        "inp_gate.weight": (per_layer, hidden),
        "proj.weight": (hidden, per_layer),
        "layer_output_scale.weight": np.ones(1, np.float32),
    }
    layers = [
        common | attention(hidden, 8, 4, size) | norms(size, "attn_q", "attn_k")
        for size in (256 if each else 512 for each in slides)
    ]
    return Shape("gemma4", settings, outer, layers)


SHAPES = {"3b": llama_3b, "moe": moe, "hybrid": hybrid, "windowed": windowed}
