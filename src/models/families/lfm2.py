"""LFM2 and LFM2-MoE: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable

import attrs

from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value, silu
from ..graph.recurrent import gated_conv
from ..layers.attention import FULL, qkv
from ..layers.experts import read_experts
from ..layers.hybrid import LINEAR, hybrid_layers
from ..loading.stored_experts import ExpertNames
from ..rope.settings import read_rope

SHARED = {
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "tie_word_embeddings": True,
}
DENSE = SHARED | {"block_ffn_dim_multiplier": 1.0}
MOE = SHARED | {"num_dense_layers": 2, "num_experts": 32, "num_experts_per_tok": 4}


@family("lfm2", "Lfm2ForCausalLM", DENSE)
def lfm2(model: Scope, config: Config) -> Value:
    inner = config.count("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if config.flag("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if factor := config.optional_number("block_ffn_dim_multiplier"):
            unit = config.count("block_multiple_of", 256)
            inner = -(-int(factor * inner) // unit) * unit
    return _forward(model, config, lambda index, scope, h: _mlp(scope, h, inner))


@family("lfm2_moe", "Lfm2MoeForCausalLM", MOE)
def lfm2_moe(model: Scope, config: Config) -> Value:
    normalized = config.flag("norm_topk_prob", True)
    spec = read_experts(config, ("num_experts",), sigmoid=True, normalized=normalized)
    spec = attrs.evolve(spec, scale=config.number("routed_scaling_factor", 1))
    bias = "expert_bias" if config.flag("use_expert_bias", True) else None

    def feed_forward(index: int, scope: Scope, h: Value) -> Value:
        if index < config.count("num_dense_layers", low=0):
            return _mlp(scope, h, config.intermediate_size)
        return scope.experts(h, spec, ExpertNames(bias=bias, layers=("w1", "w3", "w2")))

    return _forward(model, config, feed_forward)


def _forward(
    model: Scope, config: Config, feed_forward: Callable[[int, Scope, Value], Value]
) -> Value:
    rope, eps, width = read_rope(config), config.number("norm_eps", zero=True), config.hidden_size
    layers = range(config.depth)
    attending = config.counts("full_attn_idxs") if config.has("full_attn_idxs") else layers
    kinds = hybrid_layers(config, [FULL if layer in attending else LINEAR for layer in layers])

    def attend(scope: Scope, x: Value) -> Value:
        q, k, v = qkv(scope, x, config)
        q = scope.rms_norm("q_layernorm", q, eps, head_size=config.head_size)
        k = scope.rms_norm("k_layernorm", k, eps, head_size=config.head_size)
        return scope.linear("out_proj", scope.attend(q, k, v, rope), width)

    def convolve(scope: Scope, x: Value) -> Value:
        bias, taps = config.flag("conv_bias", False), config.count("conv_L_cache", low=2)
        b, c, x = scope.stacked_linear("in_proj", x, [width] * 3, bias=bias)
        y = gated_conv(scope / "conv", x, b, c, taps, bias=bias)
        return scope.linear("out_proj", y, width, bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, width)
    for index, layer, kind in zip(layers, model.layers(config.depth), kinds, strict=True):
        h = layer.rms_norm("operator_norm", x, eps)
        x += attend(layer / "self_attn", h) if kind == FULL else convolve(layer / "conv", h)
        x += feed_forward(index, layer / "feed_forward", layer.rms_norm("ffn_norm", x, eps))
    return model.head(model.rms_norm("embedding_norm", x, eps), config.vocab_size)


def _mlp(scope: Scope, x: Value, inner: int) -> Value:
    gate, up = (scope.linear(name, x, inner) for name in ("w1", "w3"))
    return scope.linear("w2", silu(gate) * up, x.width)
