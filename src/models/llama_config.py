"""Reading the configs of Llama and its near relations, as transformers 4 and 5 write them."""

from collections.abc import Mapping

import attrs

from ..domain.checks import one_of
from ..domain.dtypes import MODEL_DTYPES, DType
from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from ..domain.model.quantization import declares_fp8_cache, read_quantization
from ..domain.model.spec import AttentionSpec, LinearSpec, ModelSpec, Split

_MOST_LAYERS = 4096


@attrs.frozen(kw_only=True)
class LlamaVariant:
    """How a relation of Llama differs from it."""

    defaults: Mapping[str, object] = attrs.Factory(dict)
    """What transformers assumes for a key that the config leaves out."""
    qkv_bias: bool = False
    qk_norm: bool = False
    windows_are_opt_in: bool = False
    """`sliding_window` counts only with `use_sliding_window`, and from `max_window_layers` on."""
    has_windows: bool = True


_QWEN_DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}

LLAMA = LlamaVariant(defaults={"max_position_embeddings": 2048}, has_windows=False)
MISTRAL = LlamaVariant(
    defaults={"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8}
)
QWEN2 = LlamaVariant(defaults=_QWEN_DEFAULTS, qkv_bias=True, windows_are_opt_in=True)
QWEN3 = LlamaVariant(
    defaults=_QWEN_DEFAULTS | {"head_dim": 128}, qk_norm=True, windows_are_opt_in=True
)


def describe(config: Fields, variant: LlamaVariant) -> ModelSpec:
    one_of(f"{config.source}: hidden_act", config.text("hidden_act", "silu"), ("silu", "swish"))
    hidden, inner = config.count("hidden_size"), config.count("intermediate_size")
    heads = config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_size = config.count("head_dim", hidden // heads)
    layers = config.count("num_hidden_layers")
    if heads % kv_heads or head_size % 2 or layers > _MOST_LAYERS:
        raise HexinferError(
            f"{config.source} has {layers} layers of {heads} heads and {kv_heads} KV heads of size "
            f"{head_size}. KV heads must divide the heads, the size be even, and the layers be at "
            f"most {_MOST_LAYERS}."
        )
    attention_bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    qkv_bias = attention_bias or variant.qkv_bias
    queries, keys = heads * head_size, kv_heads * head_size
    output_bias = attention_bias and not variant.qkv_bias
    to_heads, from_heads = (Split(inputs=side, head_size=head_size) for side in (False, True))
    shapes = (
        ("self_attn.q_proj", queries, hidden, qkv_bias, to_heads),
        ("self_attn.k_proj", keys, hidden, qkv_bias, to_heads),
        ("self_attn.v_proj", keys, hidden, qkv_bias, to_heads),
        ("self_attn.o_proj", hidden, queries, output_bias, from_heads),
        ("mlp.gate_proj", inner, hidden, mlp_bias, Split()),
        ("mlp.up_proj", inner, hidden, mlp_bias, Split()),
        ("mlp.down_proj", hidden, inner, mlp_bias, Split(inputs=True)),
    )
    vocab_size = config.count("vocab_size")
    quantization = config.section("quantization_config") or config.section("compression_config")
    return ModelSpec(
        architecture=(config.texts("architectures") or (config.text("model_type"),))[0],
        dtype=_dtype(config),
        vocab_size=vocab_size,
        hidden_size=hidden,
        max_positions=config.count("max_position_embeddings"),
        attention=tuple(
            AttentionSpec(heads, kv_heads, head_size, window)
            for window in _windows(config, variant, layers)
        ),
        linears=tuple(
            LinearSpec(f"model.layers.{layer}.{name}", outputs, inputs, bias, split)
            for layer in range(layers)
            for name, outputs, inputs, bias, split in shapes
        ),
        head=LinearSpec("lm_head", vocab_size, hidden, split=Split()),
        tied_embeddings=config.flag("tie_word_embeddings", False),
        norm_parameters=hidden + layers * 2 * (hidden + head_size * variant.qk_norm),
        activation_width=hidden + 2 * (queries + keys) + inner,
        quantization=read_quantization(quantization),
        fp8_cache=declares_fp8_cache(quantization),
    )


def _dtype(config: Fields) -> DType:
    key = "dtype" if config.has("dtype") else "torch_dtype"
    return DType(one_of(f"{config.source}: {key}", config.text(key, "float32"), MODEL_DTYPES))


def _windows(config: Fields, variant: LlamaVariant, layers: int) -> list[int | None]:
    enabled = variant.has_windows and config.has("sliding_window")
    if not enabled or (variant.windows_are_opt_in and not config.flag("use_sliding_window", False)):
        return [None] * layers
    window = config.count("sliding_window")
    first = config.count("max_window_layers", low=0) if variant.windows_are_opt_in else 0
    kinds = config.texts("layer_types")
    if not kinds:
        return [window if layer >= first else None for layer in range(layers)]
    by_kind = {"full_attention": None, "sliding_attention": window}
    if len(kinds) != layers:
        raise HexinferError(f"{config.source} has {len(kinds)} layer_types for {layers} layers.")
    return [by_kind[one_of(f"{config.source}: layer_types", kind, by_kind)] for kind in kinds]
