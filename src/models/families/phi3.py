"""Phi-3 and Phi-4: Llama with stacked tensors, partial rotation and LongRoPE."""

from ...domain.json_fields import Fields
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.mlp import activation
from ..rope.settings import build_rope, rope_parameters, rope_type
from ..rope.tables import Rope

DEFAULTS = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


@family("phi3", "Phi3ForCausalLM", DEFAULTS)
def phi3(model: Scope, config: Config) -> Value:
    rope, act, eps = _rope(config), activation(config), config.eps
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size

    def attend(scope: Scope, x: Value) -> Value:
        q, k, v = scope.stacked_linear("qkv_proj", x, (queries, keys, keys))
        mixed = scope.attend(q, k, v, rope, window=config.optional_count("sliding_window"))
        return scope.linear("o_proj", mixed, x.width)

    def mlp(scope: Scope, x: Value) -> Value:
        gate, up = scope.stacked_linear("gate_up_proj", x, (config.intermediate_size,) * 2)
        return scope.linear("down_proj", act(gate) * up, x.width)

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps))
        x += mlp(layer / "mlp", layer.rms_norm("post_attention_layernorm", x, eps))
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def _rope(config: Config) -> Rope:
    settings = rope_parameters(config)
    if rope_type(settings) in ("su", "yarn"):  # what early checkpoints call LongRoPE
        settings = Fields({**settings, "rope_type": "longrope"}, settings.source)
    return build_rope(config, settings, config.head_size, partial=True)
