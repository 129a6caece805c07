"""GLM-4-MoE, which has DeepSeek V3's experts; and its Lite variant, which has its attention too."""

from functools import partial

from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import attention
from ..layers.experts import add_experts, read_grouped_experts, sparse_layers
from ..layers.latent import read_latent
from ..layers.mlp import activation, gated_mlp
from ..layers.predictors import add_predictors
from ..rope.settings import read_rope
from . import deepseek

ROUTED = {
    "rms_norm_eps": 1e-5,
    "n_shared_experts": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "num_nextn_predict_layers": 1,
}
GLM = ROUTED | {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "partial_rotary_factor": 0.5,
    "first_k_dense_replace": 1,
    "n_routed_experts": 128,
    "num_experts_per_tok": 8,
}
LITE = ROUTED | {
    "max_position_embeddings": 202_752,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_interleave": True,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
}
_ALIASES = ("num_local_experts",)


@family("glm4_moe", "Glm4MoeForCausalLM", GLM)
def glm4_moe(model: Scope, config: Config) -> Value:
    eps, dense = config.eps, config.count("first_k_dense_replace", low=0)
    attend = partial(
        attention,
        config=config,
        rope=read_rope(config, partial=True),
        qkv_bias=config.flag("attention_bias", False),
        qk_norm=config.flag("use_qk_norm", False),
    )

    def block(layer: Scope, x: Value, routes: bool = True) -> Value:
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps))
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        if routes:
            experts = read_grouped_experts(config, _ALIASES, "sigmoid")
            return add_experts(x, layer / "mlp", h, config, experts)
        return x + gated_mlp(layer / "mlp", h, config.intermediate_size, activation(config))

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for index, layer in enumerate(model.layers(config.depth)):
        x = block(layer, x, index >= dense)
    add_predictors(model, config, block)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


@family("glm4_moe_lite", "Glm4MoeLiteForCausalLM", LITE)
def glm4_moe_lite(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=config.flag("rope_interleave", False), indexed=False)
    routed = sparse_layers(config, [layer > 0 for layer in range(config.depth)])
    return deepseek.forward(model, config, latent, routed, _ALIASES)
