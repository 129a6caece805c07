"""Mistral and Ministral, which are Llama with windows; and Ministral 3."""

from functools import partial

from ..config import Config
from ..family import family, multimodal
from ..graph.builder import Scope, Value
from ..layers.attention import attention
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope, rope_parameters
from ..rope.tables import QueryScale
from ..variant import LlamaVariant
from .llama import relation

MISTRAL = LlamaVariant(
    defaults={"max_position_embeddings": 131_072, "sliding_window": 4096, "num_key_value_heads": 8},
    ignores=("attention_bias", "mlp_bias"),
)
MINISTRAL_3 = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
}
MINISTRAL_3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16_384,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}

mistral = relation("mistral", "MistralForCausalLM", MISTRAL)
ministral = relation("ministral", "MinistralForCausalLM", MISTRAL)


@family("ministral3", "Ministral3ForCausalLM", MINISTRAL_3)
def ministral3(model: Scope, config: Config) -> Value:
    """Its queries grow with their position, which keeps attention sharp in a long context."""
    if not config.has("rope_parameters"):
        config = config.updated({"rope_parameters": MINISTRAL_3_ROPE})
    settings, act, eps = rope_parameters(config), activation(config), config.eps
    growth = QueryScale(
        settings.number("llama_4_scaling_beta", zero=True),
        settings.count("original_max_position_embeddings", config.count("max_position_embeddings")),
    )
    window = config.optional_count("sliding_window")
    attend = partial(
        attention, config=config, rope=read_rope(config), window=window, query_scale=growth
    )

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps))
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        x += gated_mlp(layer / "mlp", h, config.intermediate_size, act)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


mistral3 = multimodal(
    "mistral3", "Mistral3ForConditionalGeneration", mistral, ministral, ministral3
)
