"""Nemotron-H: each layer is just one of Mamba-2, attention with no rope, an MLP or experts."""

import math

import attrs

from ...domain.checks import real_number
from ...domain.model.recurrent import ScanSpec
from ...ports import Activation
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value, activate
from ..graph.recurrent import causal_conv, gated_norm, mamba_scan
from ..layers.attention import FULL, attention
from ..layers.experts import read_grouped_experts
from ..layers.hybrid import LINEAR, hybrid_layers
from ..rope.tables import Rope

DEFAULTS = {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 4096,
    "layer_norm_epsilon": 1e-5,
    "ssm_state_size": 128,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "norm_topk_prob": True,
    "n_group": 1,
    "topk_group": 1,
}
_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
# As in transformers, these overrule the keys that took their place.
_OLD_KEYS = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "layer_types": "layers_block_type",
}
# How transformers 5 writes it.
_INFINITY = {"__float__": "Infinity"}


@family("nemotron_h", "NemotronHForCausalLM", DEFAULTS)
def nemotron_h(model: Scope, config: Config) -> Value:
    config = config.updated({new: config[old] for old, new in _OLD_KEYS.items() if config.has(old)})
    kinds = _kinds(config)
    config = config.updated({"num_hidden_layers": len(kinds)})
    eps, positions = config.number("layer_norm_epsilon"), config.count("max_position_embeddings")
    no_rope = Rope(head_size=config.head_size, frequencies=(), max_positions=positions)
    model.also_stored_as("backbone")
    model.beside("mtp").skip()

    x = model.embedding("embeddings", config.vocab_size, config.hidden_size)
    for layer, kind in zip(model.layers(config.depth), kinds, strict=True):
        mixer, h = layer / "mixer", layer.rms_norm("norm", x, eps)
        if kind == LINEAR:
            x += _mamba(mixer, h, config, eps)
        elif kind == FULL:
            x += attention(mixer, h, config, no_rope)
        elif kind == "mlp":
            x += _mlp(mixer, h, config, config.intermediate_size)
        else:
            x += _experts(mixer, h, config)
            inner = config.count("moe_shared_expert_intermediate_size")
            x += _mlp(mixer / "shared_experts", h, config, inner)
    return model.head(model.rms_norm("norm_f", x, eps), config.vocab_size)


def _mamba(scope: Scope, x: Value, config: Config, eps: float) -> Value:
    config.choice("mamba_hidden_act", ("silu", "swish"), "silu")
    spec = ScanSpec(
        heads=config.count("mamba_num_heads"),
        key_heads=config.count("n_groups"),
        key_size=config.count("ssm_state_size"),
        value_size=config.count("mamba_head_dim"),
    )
    inner, keys, bias = spec.value_width, spec.key_width, config.flag("use_bias", False)
    widths = [inner, inner, keys, keys, spec.heads]
    z, *xbc, dt = scope.stacked_linear("in_proj", x, widths, bias=bias)
    taps = config.count("conv_kernel", low=2)
    u, b, c = causal_conv(scope / "conv1d", xbc, taps, bias=config.flag("use_conv_bias", True))
    y = mamba_scan(scope, u, b, c, dt, spec, _step_limits(config))
    y = gated_norm(scope / "norm", y, z, inner // spec.key_heads, eps, gate_first=True)
    return scope.linear("out_proj", y, x.width, bias=bias)


def _mlp(scope: Scope, x: Value, config: Config, inner: int) -> Value:
    config.choice("mlp_hidden_act", ("relu2",), "relu2")
    bias = config.flag("mlp_bias", False)
    up = scope.linear("up_proj", x, inner, bias=bias)
    return scope.linear("down_proj", activate(up, Activation.RELU2), x.width, bias=bias)


def _experts(scope: Scope, x: Value, config: Config) -> Value:
    if config.has("moe_latent_size"):
        raise config.refusal("moe_latent_size", "must be null: latent experts are not supported")
    spec = read_grouped_experts(config, ("num_local_experts",), "sigmoid")
    return scope.experts(x, attrs.evolve(spec, relu2=True))


def _kinds(config: Config) -> list[str]:
    pattern = config.text("hybrid_override_pattern", "ME*-")
    if set(pattern) - set(_LETTERS):
        raise config.refusal("hybrid_override_pattern", f"must be made of {' '.join(_LETTERS)}")
    kinds = config.texts("layers_block_type") or [_LETTERS[letter] for letter in pattern]
    key = "layer_types" if config.has("layer_types") else "layers_block_type"
    return hybrid_layers(config, kinds, key=key, others=("mlp", "moe"))


def _step_limits(config: Config) -> tuple[float, float]:
    limits, name = (
        config.raw("time_step_limit") or (0, math.inf),
        f"{config.source}: time_step_limit",
    )
    if not isinstance(limits, list | tuple) or len(limits) != 2:
        raise config.refusal("time_step_limit", "must list two numbers")
    least = real_number(name, limits[0], 0)
    unbounded = limits[1] in (math.inf, _INFINITY)
    return least, math.inf if unbounded else real_number(name, limits[1], least)
