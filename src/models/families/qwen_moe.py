"""Qwen2-MoE and Qwen3-MoE: each is its dense relation, with experts in most layers."""

from collections.abc import Callable, Sequence
from functools import partial

from ...domain.model.experts import ExpertsSpec
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import SLIDING, attention, layer_types, window_of
from ..layers.experts import read_experts
from ..layers.mlp import activation, gated_mlp
from ..loading.stored_experts import ExpertNames
from ..rope.settings import read_rope

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}
QWEN2 = DEFAULTS | {
    "num_key_value_heads": 16,
    "max_window_layers": 28,
    "qkv_bias": True,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}
QWEN3 = DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8}
# Its sigmoid gate makes it a mixture of one.
SHARED = ExpertNames(router="shared_expert_gate", bias=None, expert="shared_expert")


@family("qwen2_moe", "Qwen2MoeForCausalLM", QWEN2)
def qwen2_moe(model: Scope, config: Config) -> Value:
    slides, end = config.flag("use_sliding_window", False), config.count("max_window_layers", low=0)
    kinds = layer_types(config, lambda layer: slides and layer % 2 == 0 and layer < end)
    if SLIDING in kinds and not slides:
        raise config.refusal("use_sliding_window", f"must be true if layer_types has {SLIDING}")
    windows = [window_of(config, kind) for kind in kinds]

    add_experts = partial(add_gated_shared_expert, config=config)
    attend = partial(attention, qkv_bias=config.flag("qkv_bias", False))
    return _forward(model, config, attend, windows, ("num_experts",), add_experts)


@family("qwen3_moe", "Qwen3MoeForCausalLM", QWEN3)
def qwen3_moe(model: Scope, config: Config) -> Value:
    slides = config.flag("use_sliding_window", False)
    windows = [config.optional_count("sliding_window") if slides else None] * config.depth
    attend = partial(attention, bias=config.flag("attention_bias", False), qk_norm=True)
    return _forward(
        model,
        config,
        attend,
        windows,
        ("num_local_experts", "num_experts"),
        lambda x, scope, h, routed: x + scope.experts(h, routed),
    )


def add_gated_shared_expert(
    x: Value, scope: Scope, h: Value, routed: ExpertsSpec, config: Config
) -> Value:
    """`x`, plus the routed experts of `h` and the shared one."""
    inner = config.count("shared_expert_intermediate_size")
    shared = ExpertsSpec(count=1, chosen=1, width=h.width, inner=inner, sigmoid=True)
    return x + scope.experts(h, routed) + scope.experts(h, shared, SHARED)


def _forward(
    model: Scope,
    config: Config,
    attend: Callable[..., Value],
    windows: Sequence[int | None],
    count_keys: Sequence[str],
    add_experts: Callable[[Value, Scope, Value, ExpertsSpec], Value],
) -> Value:
    rope, eps, normalized = read_rope(config), config.eps, config.flag("norm_topk_prob", False)
    dense, every = config.counts("mlp_only_layers"), config.count("decoder_sparse_step", 1)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for index, (layer, window) in enumerate(zip(model.layers(config.depth), windows, strict=True)):
        h = layer.rms_norm("input_layernorm", x, eps)
        x += attend(layer / "self_attn", h, config, rope, window=window)
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        if index in dense or (index + 1) % every:
            x += gated_mlp(layer / "mlp", h, config.intermediate_size, activation(config))
        else:
            routed = read_experts(config, count_keys, normalized=normalized)
            x = add_experts(x, layer / "mlp", h, routed)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)
