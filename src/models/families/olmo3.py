"""OLMo 3: it norms what each block gives and not what it takes, and all of q and k at once."""

from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import FULL, SLIDING, layer_types, qkv, window_of
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_ropes

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096}
THETA = 500_000


@family("olmo3", "Olmo3ForCausalLM", DEFAULTS)
def olmo3(model: Scope, config: Config) -> Value:
    act, eps, bias = activation(config), config.eps, config.flag("attention_bias", False)
    ropes = read_ropes(config, {FULL: config.number("rope_theta", THETA), SLIDING: THETA})
    kinds = layer_types(config, lambda layer: (layer + 1) % 4 != 0)

    def attend(scope: Scope, x: Value, kind: str) -> Value:
        q, k, v = qkv(scope, x, config, bias=bias)
        q, k = scope.rms_norm("q_norm", q, eps), scope.rms_norm("k_norm", k, eps)
        mixed = scope.attend(q, k, v, ropes[kind], window=window_of(config, kind))
        return scope.linear("o_proj", mixed, x.width, bias=bias)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, kind in zip(model.layers(config.depth), kinds, strict=True):
        x += layer.rms_norm("post_attention_layernorm", attend(layer / "self_attn", x, kind), eps)
        h = gated_mlp(layer / "mlp", x, config.intermediate_size, act)
        x += layer.rms_norm("post_feedforward_layernorm", h, eps)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)
