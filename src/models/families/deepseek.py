"""DeepSeek V2, V3 and V3.2, and Youtu: latent attention, with or without experts."""

from collections.abc import Sequence

from ...domain.model.latent import LatentSpec
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.experts import add_experts, read_grouped_experts, sparse_layers
from ..layers.latent import latent_attention, read_latent
from ..layers.mlp import activation, gated_mlp
from ..layers.predictors import add_predictors
from ..rope.settings import read_rope, rope_parameters

LATENTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_interleave": True,
}
V2 = LATENTS | {"max_position_embeddings": 2048, "n_shared_experts": 2}
V3 = LATENTS | {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
V32 = V3 | {"max_position_embeddings": 163_840}
YOUTU = LATENTS | {"max_position_embeddings": 131_072, "tie_word_embeddings": True}


@family("deepseek_v2", "DeepseekV2ForCausalLM", V2)
def deepseek_v2(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=True, indexed=False)
    bias = config.flag("mlp_bias", False)
    return forward(model, config, latent, _routed(config), ("num_experts",), "softmax", bias=bias)


@family("deepseek_v3", "DeepseekV3ForCausalLM", V3)
def deepseek_v3(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=config.flag("rope_interleave", False), indexed=False)
    return forward(model, config, latent, _routed(config), ("num_local_experts",))


@family("deepseek_v32", "DeepseekV32ForCausalLM", V32)
def deepseek_v32(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=True, indexed=True)
    routed = sparse_layers(config, _routed(config))
    return forward(model, config, latent, routed, ("num_local_experts", "num_experts"))


@family("youtu", "YoutuForCausalLM", YOUTU)
def youtu(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=config.flag("rope_interleave", False), indexed=False)
    return forward(model, config, latent, [False] * config.depth)


def forward(
    model: Scope,
    config: Config,
    latent: LatentSpec,
    routed: Sequence[bool],
    aliases: Sequence[str] = (),
    gate: str = "sigmoid",
    *,
    bias: bool = False,
) -> Value:
    """`aliases` are other keys for the number of experts."""
    rope, eps = read_rope(config, latent.rotary_size), config.eps
    if rope.long:
        raise rope_parameters(config).refusal(
            "rope_type", "cannot be longrope with latent attention"
        )

    def block(layer: Scope, x: Value, routes: bool = True) -> Value:
        h = layer.rms_norm("input_layernorm", x, eps)
        x += latent_attention(layer / "self_attn", h, config, latent, rope)
        h, mlp = layer.rms_norm("post_attention_layernorm", x, eps), layer / "mlp"
        if routes:
            experts = read_grouped_experts(config, aliases, gate)
            return add_experts(x, mlp, h, config, experts, bias=bias)
        return x + gated_mlp(mlp, h, config.intermediate_size, activation(config), bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, routes in zip(model.layers(config.depth), routed, strict=True):
        x = block(layer, x, routes)
    add_predictors(model, config, block)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def _routed(config: Config) -> list[bool]:
    first, every = (
        config.count("first_k_dense_replace", 0, low=0),
        config.count("moe_layer_freq", 1),
    )
    return [layer >= first and layer % every == 0 for layer in range(config.depth)]
