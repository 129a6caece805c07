"""Qwen2, which is Llama with biases on q, k and v; and Qwen3, which norms q and k instead."""

from ..variant import LlamaVariant
from .llama import relation

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
QWEN2 = LlamaVariant(
    defaults=DEFAULTS,
    qkv_bias=True,
    windows_are_opt_in=True,
    ignores=("attention_bias", "mlp_bias"),
)
QWEN3 = LlamaVariant(
    defaults=DEFAULTS | {"head_dim": 128},
    qk_norm=True,
    windows_are_opt_in=True,
    ignores=("mlp_bias",),
)

qwen2 = relation("qwen2", "Qwen2ForCausalLM", QWEN2)
qwen3 = relation("qwen3", "Qwen3ForCausalLM", QWEN3)
