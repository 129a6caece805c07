"""DeepSeek V2, V3 and V3.2, and Youtu: latent attention, with or without experts."""

from collections.abc import Sequence
from functools import partial

from ...domain.checks import whole_number
from ...domain.model.experts import ExpertsSpec
from ...domain.model.latent import LatentSpec
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.latent import latent_attention, read_latent
from ..layers.mlp import activation, gated_mlp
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

# Planning lists every expert's layers. V3 has 15,616 experts in all.
_MOST_EXPERTS, _MOST_PREDICTORS = 1 << 17, 16


@family("deepseek_v2", "DeepseekV2ForCausalLM", V2)
def deepseek_v2(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=True, indexed=False)
    experts = _experts(config, _routed(config), "softmax", aliases=("num_experts",))
    return _forward(model, config, latent, experts, bias=config.flag("mlp_bias", False))


@family("deepseek_v3", "DeepseekV3ForCausalLM", V3)
def deepseek_v3(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=config.flag("rope_interleave", False), indexed=False)
    experts = _experts(config, _routed(config), "sigmoid", aliases=("num_local_experts",))
    return _forward(model, config, latent, experts)


@family("deepseek_v32", "DeepseekV32ForCausalLM", V32)
def deepseek_v32(model: Scope, config: Config) -> Value:
    routed = _routed(config)
    if kinds := config.texts("mlp_layer_types"):
        if len(kinds) != config.depth or set(kinds) - {"dense", "sparse"}:
            raise config.refusal(
                "mlp_layer_types", f"must call {config.depth} layers dense or sparse"
            )
        routed = [kind == "sparse" for kind in kinds]
    experts = _experts(config, routed, "sigmoid", aliases=("num_local_experts", "num_experts"))
    return _forward(model, config, read_latent(config, interleaved=True, indexed=True), experts)


@family("youtu", "YoutuForCausalLM", YOUTU)
def youtu(model: Scope, config: Config) -> Value:
    latent = read_latent(config, interleaved=config.flag("rope_interleave", False), indexed=False)
    return _forward(model, config, latent, [None] * config.depth)


def _forward(
    model: Scope,
    config: Config,
    latent: LatentSpec,
    experts: Sequence[ExpertsSpec | None],
    *,
    bias: bool = False,
) -> Value:
    rope, eps = read_rope(config, latent.rotary_size), config.eps
    if rope.long:
        raise rope_parameters(config).refusal(
            "rope_type", "cannot be longrope with latent attention"
        )
    if any(experts):
        config.choice("hidden_act", ("silu", "swish"), "silu")
    mlp = partial(gated_mlp, act=activation(config), bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, routed in zip(model.layers(config.depth), experts, strict=True):
        h = layer.rms_norm("input_layernorm", x, eps)
        x += latent_attention(layer / "self_attn", h, config, latent, rope)
        h, moe = layer.rms_norm("post_attention_layernorm", x, eps), layer / "mlp"
        if routed is None:
            x += mlp(layer / "mlp", h, config.intermediate_size)
        elif shared := config.count("n_shared_experts", 0, low=0):
            common = mlp(moe / "shared_experts", h, shared * routed.inner)
            x = x + moe.experts(h, routed) + common
        else:
            (moe / "shared_experts").skip()  # transformers saves them, empty
            x += moe.experts(h, routed)
    # The layers after the last predict tokens further ahead, which decoding does not need.
    predictors = min(config.count("num_nextn_predict_layers", 0, low=0), _MOST_PREDICTORS)
    for layer in model.layers(config.depth + predictors)[config.depth :]:
        layer.skip()
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def _routed(config: Config) -> list[bool]:
    first, every = (
        config.count("first_k_dense_replace", 0, low=0),
        config.count("moe_layer_freq", 1),
    )
    return [layer >= first and layer % every == 0 for layer in range(config.depth)]


def _experts(
    config: Config, routed: Sequence[bool], gate: str, aliases: Sequence[str]
) -> Sequence[ExpertsSpec | None]:
    """Each layer's. In transformers, any of `aliases` overrules `n_routed_experts`."""
    if not any(routed):
        return [None] * len(routed)
    key = next((key for key in aliases if config.has(key)), "n_routed_experts")
    count = whole_number(
        f"{config.source}: {key}", config.count(key), 1, _MOST_EXPERTS // sum(routed)
    )
    sigmoid = config.choice("scoring_func", (gate,), gate) == "sigmoid"
    methods = ("greedy", "group_limited_greedy")
    grouped = sigmoid or config.choice("topk_method", methods, "greedy") != "greedy"
    groups = config.count("n_group", 1) if grouped else 1
    spec = ExpertsSpec(
        count=count,
        chosen=config.count("num_experts_per_tok"),
        width=config.hidden_size,
        inner=config.count("moe_intermediate_size"),
        sigmoid=sigmoid,
        groups=groups,
        chosen_groups=config.count("topk_group") if groups > 1 else 1,
        group_leaders=2 if sigmoid and groups > 1 else 1,
        # transformers' V2 never normalises, and no V2 checkpoint asks it to.
        normalized=sigmoid and config.flag("norm_topk_prob", False),
        scale=config.number("routed_scaling_factor", 1),
    )
    return [spec if each else None for each in routed]
