"""SmolLM3: Llama, with no rotation in every fourth layer."""

from functools import partial

from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import attention, layer_types, window_of
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


@family("smollm3", "SmolLM3ForCausalLM", DEFAULTS)
def smollm3(model: Scope, config: Config) -> Value:
    rope, act, eps, rotates = read_rope(config), activation(config), config.eps, _rotates(config)
    windowed = config.flag("use_sliding_window", False)
    kinds = layer_types(config, lambda layer: windowed and not rotates[layer])
    attend = partial(attention, config=config, bias=config.flag("attention_bias", False))
    mlp = partial(
        gated_mlp, inner=config.intermediate_size, act=act, bias=config.flag("mlp_bias", False)
    )

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, kind, turns in zip(model.layers(config.depth), kinds, rotates, strict=True):
        x += attend(
            layer / "self_attn",
            layer.rms_norm("input_layernorm", x, eps),
            rope=rope if turns else rope.without_rotation(),
            window=window_of(config, kind),
        )
        x += mlp(layer / "mlp", layer.rms_norm("post_attention_layernorm", x, eps))
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def _rotates(config: Config) -> list[bool]:
    """In spite of its name, `no_rope_layers` has a 1 for each layer that rotates."""
    if not config.has("no_rope_layers"):
        interval = config.count("no_rope_layer_interval")
        return [(layer + 1) % interval != 0 for layer in range(config.depth)]
    if len(listed := config.counts("no_rope_layers")) < config.depth:
        raise config.refusal("no_rope_layers", f"must list {config.depth} layers")
    return [bool(each) for each in listed[: config.depth]]
