"""Gemma 2 and Gemma 3: a norm before and after each block, and windows between global layers."""

import math

from ..config import Config
from ..family import family, multimodal
from ..graph.builder import Scope, Value, softcap
from ..layers.attention import FULL, SLIDING, layer_types, qkv, window_of
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope, read_ropes
from ..rope.tables import Rope
from ..vision.gemma3 import Gemma3Vision

# A multimodal checkpoint's config leaves out every key that has its default.
SHARED = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
GEMMA_2 = SHARED | {
    "vocab_size": 256_000,
    "max_position_embeddings": 8192,
    "attn_logit_softcapping": 50,
    "final_logit_softcapping": 30,
}
GEMMA_3 = SHARED | {"vocab_size": 262_208, "max_position_embeddings": 131_072}


@family("gemma2", "Gemma2ForCausalLM", GEMMA_2)
def gemma2(model: Scope, config: Config) -> Value:
    """It soft-caps attention's scores."""
    ropes = dict.fromkeys((FULL, SLIDING), read_rope(config))
    kinds = layer_types(config, lambda layer: layer % 2 == 0)
    cap = config.optional_number("attn_logit_softcapping")
    return _forward(model, config, kinds, ropes, score_cap=cap, qk_norm=False)


@family("gemma3_text", "Gemma3ForCausalLM", GEMMA_3)
def gemma3(model: Scope, config: Config) -> Value:
    """It norms q and k instead, and its windowed layers have a rope of their own."""
    thetas = {
        FULL: config.number("rope_theta", 1e6),
        SLIDING: config.number("rope_local_base_freq", 1e4),
    }
    period = config.count("sliding_window_pattern", 6)
    kinds = layer_types(config, lambda layer: (layer + 1) % period != 0)
    return _forward(model, config, kinds, read_ropes(config, thetas), score_cap=None, qk_norm=True)


gemma3_multimodal = multimodal(
    "gemma3",
    "Gemma3ForConditionalGeneration",
    gemma3,
    overrides={"final_logit_softcapping": None},
    vision=Gemma3Vision,
)


def _forward(
    model: Scope,
    config: Config,
    kinds: list[str],
    ropes: dict[str, Rope],
    *,
    score_cap: float | None,
    qk_norm: bool,
) -> Value:
    if config.raw("use_bidirectional_attention"):
        raise config.refusal("use_bidirectional_attention", "must be false: only causal models run")
    model.overflows_float16()
    act, bias = activation(config, "hidden_activation"), config.flag("attention_bias", False)
    width, scale = config.hidden_size, 1 / math.sqrt(config.number("query_pre_attn_scalar"))

    def norm(scope: Scope, name: str, x: Value, head_size: int | None = None) -> Value:
        return scope.rms_norm(name, x, config.eps, offset=1, head_size=head_size)

    def attend(scope: Scope, x: Value, kind: str) -> Value:
        q, k, v = qkv(scope, x, config, bias=bias)
        if qk_norm:
            q, k = (
                norm(scope, "q_norm", q, config.head_size),
                norm(scope, "k_norm", k, config.head_size),
            )
        window = window_of(config, kind)
        mixed = scope.attend(q, k, v, ropes[kind], window=window, scale=scale, softcap=score_cap)
        return scope.linear("o_proj", mixed, width, bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, width, scale=math.sqrt(width))
    for layer, kind in zip(model.layers(config.depth), kinds, strict=True):
        h = attend(layer / "self_attn", norm(layer, "input_layernorm", x), kind)
        x += norm(layer, "post_attention_layernorm", h)
        h = norm(layer, "pre_feedforward_layernorm", x)
        h = gated_mlp(layer / "mlp", h, config.intermediate_size, act)
        x += norm(layer, "post_feedforward_layernorm", h)
    logits = model.head(norm(model, "norm", x), config.vocab_size)
    return softcap(logits, config.optional_number("final_logit_softcapping"))
