"""Granite: Llama, with a constant factor on the embeddings, scores, residuals and logits."""

from functools import partial

from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import attention
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope


@family("granite", "GraniteForCausalLM", {"max_position_embeddings": 2048})
def granite(model: Scope, config: Config) -> Value:
    act, eps, depth_scale = activation(config), config.eps, config.number("residual_multiplier", 1)
    attend = partial(
        attention,
        config=config,
        rope=read_rope(config),
        bias=config.flag("attention_bias", False),
        scale=config.number("attention_multiplier", 1),
    )
    mlp = partial(
        gated_mlp, inner=config.intermediate_size, act=act, bias=config.flag("mlp_bias", False)
    )

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    x *= config.number("embedding_multiplier", 1)
    for layer in model.layers(config.depth):
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps)) * depth_scale
        x += mlp(layer / "mlp", layer.rms_norm("post_attention_layernorm", x, eps)) * depth_scale
    logits = model.head(model.rms_norm("norm", x, eps), config.vocab_size)
    return logits / config.number("logits_scaling", 1)
