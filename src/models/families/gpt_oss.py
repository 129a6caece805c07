"""gpt-oss: attention sinks, a window in every other layer, and experts with a clamped gate."""

from functools import partial

from ...domain.model.experts import ClampedGate
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import attention, layer_types, window_of
from ..layers.experts import read_experts
from ..loading.stored_experts import ExpertNames
from ..rope.settings import read_rope
from .mixtral import COUNT_KEYS

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
NAMES = ExpertNames(router="router")


@family("gpt_oss", "GptOssForCausalLM", DEFAULTS)
def gpt_oss(model: Scope, config: Config) -> Value:
    model.overflows_float16()
    if not config.has("rope_parameters"):
        config = config.updated({"rope_parameters": YARN})
    bias, eps = config.flag("attention_bias", True), config.eps
    attend = partial(attention, config=config, rope=read_rope(config), bias=bias, sinks=True)
    kinds = layer_types(config, lambda layer: layer % 2 == 0)
    clamp = ClampedGate(
        limit=config.number("swiglu_limit", 7), alpha=config.number("swiglu_alpha", 1.702)
    )
    # A softmax of the chosen logits is that of them all, normalised.
    experts = read_experts(config, COUNT_KEYS, "intermediate_size", normalized=True, clamp=clamp)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, kind in zip(model.layers(config.depth), kinds, strict=True):
        h = layer.rms_norm("input_layernorm", x, eps)
        x += attend(layer / "self_attn", h, window=window_of(config, kind))
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        x += (layer / "mlp").experts(h, experts, NAMES)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)
