"""Llama, and the relations that differ from it only in a few settings."""

from functools import partial

import attrs

from ...domain.json_fields import Fields
from ..architecture import Architecture
from ..config import Config
from ..family import Family, family
from ..graph.builder import Scope, Value
from ..layers.attention import attention
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope
from ..variant import LlamaVariant

LLAMA = LlamaVariant(defaults={"max_position_embeddings": 2048}, has_windows=False)


def forward(model: Scope, config: Config, variant: LlamaVariant) -> Value:
    rope, act, eps = read_rope(config), activation(config), config.eps
    attend = partial(
        attention,
        config=config,
        rope=rope,
        bias=variant.flag(config, "attention_bias"),
        qkv_bias=variant.qkv_bias,
        qk_norm=variant.qk_norm,
    )
    mlp = partial(
        gated_mlp, inner=config.intermediate_size, act=act, bias=variant.flag(config, "mlp_bias")
    )

    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer, window in zip(model.layers(config.depth), variant.windows(config), strict=True):
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps), window=window)
        x += mlp(layer / "mlp", layer.rms_norm("post_attention_layernorm", x, eps))
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)


def relation(model_type: str, class_name: str, variant: LlamaVariant) -> Family:
    return family(model_type, class_name, variant.defaults)(partial(forward, variant=variant))


llama = relation("llama", "LlamaForCausalLM", LLAMA)


class Llama(Architecture):
    """Runs another model's config as a variant of Llama, unless it has settings Llama lacks."""

    def __init__(self, config: Fields, variant: LlamaVariant = LLAMA) -> None:
        if foreign := config.raw("model_type") != llama.model_type:
            variant.refuse_unknown(config)
        super().__init__(config, partial(forward, variant=variant), variant.defaults)
        if foreign:
            layers = tuple(f"model.layers.{index}." for index in range(len(self.spec.attention)))
            self.graph = attrs.evolve(self.graph, required=layers)
