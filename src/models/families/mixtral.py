"""Mixtral, which is Mistral with experts in every layer."""

from collections.abc import Callable
from functools import partial

from ...domain.model.experts import ExpertsSpec
from ..config import Config
from ..family import family
from ..graph.builder import Scope, Value
from ..layers.attention import attention
from ..layers.experts import read_experts
from ..loading.stored_experts import ExpertNames
from ..rope.settings import read_rope

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}
COUNT_KEYS = ("num_experts", "num_local_experts")
NAMES = ExpertNames(layers=("w1", "w3", "w2"))


@family("mixtral", "MixtralForCausalLM", DEFAULTS)
def mixtral(model: Scope, config: Config) -> Value:
    window = config.optional_count("sliding_window")
    attend = partial(attention, config=config, rope=read_rope(config), window=window)
    experts = read_experts(config, COUNT_KEYS, "intermediate_size", normalized=True)
    return forward(model, config, attend, experts, NAMES)


def forward(
    model: Scope,
    config: Config,
    attend: Callable[[Scope, Value], Value],
    experts: ExpertsSpec,
    names: ExpertNames,
) -> Value:
    eps = config.eps
    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for layer in model.layers(config.depth):
        x += attend(layer / "self_attn", layer.rms_norm("input_layernorm", x, eps))
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        x += (layer / "block_sparse_moe").experts(h, experts, names)
    return model.head(model.rms_norm("norm", x, eps), config.vocab_size)
