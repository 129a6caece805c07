"""Reading the configs of DeepSeek V2, V3 and V3.2, and of Youtu: the models with MLA."""

import math
from collections.abc import Iterator, Mapping

import attrs

from ..domain.checks import one_of, whole_number
from ..domain.dtypes import MODEL_DTYPES, DType
from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from ..domain.model.experts import ExpertsSpec
from ..domain.model.latent import IndexerSpec, LatentSpec
from ..domain.model.spec import AttentionKind, LinearSpec, ModelSpec
from .layers.rope import latent_score_gain

# Planning lists every expert's layers. V3 has 15,616 experts in all.
_MOST_LAYERS, _MOST_EXPERTS = 4096, 1 << 17


@attrs.frozen(kw_only=True)
class DeepseekVariant:
    defaults: Mapping[str, object]
    """What transformers assumes for a key that the config leaves out."""
    gate: str | None
    """The router's scoring function. With None, every layer is dense."""
    indexed: bool = False
    mlp_bias_is_optional: bool = False
    interleaving_is_optional: bool = False


_LATENTS = {
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V2 = {"max_position_embeddings": 2048, "n_shared_experts": 2}
_V3 = {
    "max_position_embeddings": 4096,
    "first_k_dense_replace": 3,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}

DEEPSEEK_V2 = DeepseekVariant(defaults=_LATENTS | _V2, gate="softmax", mlp_bias_is_optional=True)
DEEPSEEK_V3 = DeepseekVariant(
    defaults=_LATENTS | _V3, gate="sigmoid", interleaving_is_optional=True
)
DEEPSEEK_V32 = DeepseekVariant(
    defaults=_LATENTS | _V3 | {"max_position_embeddings": 163_840}, gate="sigmoid", indexed=True
)
YOUTU = DeepseekVariant(
    defaults=_LATENTS | {"max_position_embeddings": 131_072, "tie_word_embeddings": True},
    gate=None,
    interleaving_is_optional=True,
)


@attrs.frozen(kw_only=True)
class DeepseekShape:
    hidden: int
    attention: LatentSpec
    query_rank: int | None
    """With None, one layer makes the queries, and not two."""
    inner: tuple[int, ...]
    """Of each layer's dense MLP, or its shared experts. 0 if it has neither."""
    routed: tuple[bool, ...]
    experts: ExpertsSpec | None

    @property
    def from_hidden(self) -> dict[str, int]:
        """The attention layers that read the hidden state, and their outputs."""
        spec, rank = self.attention, self.query_rank
        layers = {"q_a_proj": rank} if rank else {"q_proj": spec.heads * spec.query_size}
        layers["kv_a_proj_with_mqa"] = spec.head_size
        if spec.indexer:
            layers["indexer.wk"] = spec.indexer.head_size
            layers["indexer.weights_proj"] = spec.indexer.heads
        return layers

    @property
    def from_query_rank(self) -> dict[str, int]:
        spec = self.attention
        layers = {"q_b_proj": spec.heads * spec.query_size} if self.query_rank else {}
        if spec.indexer:
            layers["indexer.wq_b"] = spec.indexer.heads * spec.indexer.head_size
        return layers

    @property
    def values(self) -> int:
        return self.attention.heads * self.attention.value_size

    def mlp(self, layer: int) -> str:
        return f"model.layers.{layer}.mlp" + ".shared_experts" * self.routed[layer]


def read_shape(config: Fields, variant: DeepseekVariant) -> DeepseekShape:
    one_of(f"{config.source}: hidden_act", config.text("hidden_act", "silu"), ("silu", "swish"))
    layers = config.count("num_hidden_layers")
    whole_number(f"{config.source}: num_hidden_layers", layers, 1, _MOST_LAYERS)
    routed = _routed_layers(config, variant, layers)
    experts = _experts(config, variant, sum(routed)) if any(routed) else None
    sharing = config.count("n_shared_experts", 0, low=0) * experts.inner if experts else 0
    has_rank = variant.indexed or config.has("q_lora_rank")
    return DeepseekShape(
        hidden=config.count("hidden_size"),
        attention=_attention(config, variant),
        query_rank=config.count("q_lora_rank") if has_rank else None,
        inner=tuple(sharing if each else config.count("intermediate_size") for each in routed),
        routed=routed,
        experts=experts,
    )


def describe(config: Fields, variant: DeepseekVariant, shape: DeepseekShape) -> ModelSpec:
    architecture = (config.texts("architectures") or (config.text("model_type"),))[0]
    if quantized := config.section("quantization_config") or config.section("compression_config"):
        raise HexinferError(
            f"The checkpoint is quantised with {quantized.text('quant_method', 'unnamed')}, and "
            f"{architecture} loads only from floats. Use a bfloat16 conversion of it, with no "
            "quantization_config; --quantization w8a8 makes that int8."
        )
    attention, experts, hidden = shape.attention, shape.experts, shape.hidden
    layers, vocab_size = len(shape.routed), config.count("vocab_size")
    norms = 2 * hidden + (shape.query_rank or 0) + attention.latent_size
    norms += 2 * attention.indexer.head_size if attention.indexer else 0
    router = experts.count * (hidden + experts.sigmoid) if experts else 0
    projections = sum(shape.from_hidden.values()) + sum(shape.from_query_rank.values())
    key = "dtype" if config.has("dtype") else "torch_dtype"
    return ModelSpec(
        architecture=architecture,
        dtype=DType(one_of(f"{config.source}: {key}", config.text(key, "float32"), MODEL_DTYPES)),
        vocab_size=vocab_size,
        hidden_size=hidden,
        max_positions=config.count("max_position_embeddings"),
        attention=(attention,) * layers,
        linears=tuple(_linears(config, variant, shape)),
        head=LinearSpec("lm_head", vocab_size, hidden),
        tied_embeddings=config.flag("tie_word_embeddings", False),
        norm_parameters=hidden + layers * norms + sum(shape.routed) * router,
        activation_width=hidden + projections + shape.values + max(shape.inner),
        kind=AttentionKind.SPARSE_MLA if attention.indexer else AttentionKind.MLA,
        experts=experts,
    )


def _attention(config: Fields, variant: DeepseekVariant) -> LatentSpec:
    plain, rotary = config.count("qk_nope_head_dim"), config.count("qk_rope_head_dim")
    indexer = IndexerSpec(
        heads=config.count("index_n_heads", 64),
        head_size=config.count("index_head_dim", 128),
        top_k=config.count("index_topk", 2048),
    )
    if rotary % 2 or (variant.indexed and rotary > indexer.head_size):
        raise HexinferError(
            f"{config.source}: qk_rope_head_dim must be even, and no more than an indexer's "
            f"index_head_dim, not {rotary}."
        )
    return LatentSpec(
        heads=config.count("num_attention_heads"),
        latent_size=config.count("kv_lora_rank"),
        rotary_size=rotary,
        key_size=plain,
        value_size=config.count("v_head_dim"),
        interleaved=not variant.interleaving_is_optional or config.flag("rope_interleave", True),
        indexer=indexer if variant.indexed else None,
        scale=latent_score_gain(config) / math.sqrt(plain + rotary),
    )


def _routed_layers(config: Fields, variant: DeepseekVariant, layers: int) -> tuple[bool, ...]:
    if variant.gate is None:
        return (False,) * layers
    if variant.indexed and (kinds := config.texts("mlp_layer_types")):
        name = f"{config.source}: mlp_layer_types"
        if len(kinds) != layers:
            raise HexinferError(f"{name} has {len(kinds)} entries for {layers} layers.")
        return tuple(one_of(name, kind, ("dense", "sparse")) == "sparse" for kind in kinds)
    first, every = (
        config.count("first_k_dense_replace", 0, low=0),
        config.count("moe_layer_freq", 1),
    )
    return tuple(layer >= first and layer % every == 0 for layer in range(layers))


def _experts(config: Fields, variant: DeepseekVariant, layers: int) -> ExpertsSpec:
    gate, count = str(variant.gate), config.count("n_routed_experts")
    one_of(f"{config.source}: scoring_func", config.text("scoring_func", gate), (gate,))
    whole_number(f"{config.source}: n_routed_experts", count, 1, _MOST_EXPERTS // layers)
    sigmoid = grouped = gate == "sigmoid"
    if not sigmoid:
        name, methods = f"{config.source}: topk_method", ("greedy", "group_limited_greedy")
        grouped = one_of(name, config.text("topk_method", "greedy"), methods) != "greedy"
    groups = config.count("n_group", 1) if grouped else 1
    return ExpertsSpec(
        count=count,
        chosen=config.count("num_experts_per_tok"),
        width=config.count("hidden_size"),
        inner=config.count("moe_intermediate_size"),
        sigmoid=sigmoid,
        groups=groups,
        chosen_groups=config.count("topk_group") if groups > 1 else 1,
        group_leaders=2 if sigmoid and groups > 1 else 1,
        # transformers' V2 never normalises, and no V2 checkpoint asks it to.
        normalized=sigmoid and config.flag("norm_topk_prob", False),
        scale=config.number("routed_scaling_factor", 1),
    )


def _linears(
    config: Fields, variant: DeepseekVariant, shape: DeepseekShape
) -> Iterator[LinearSpec]:
    """All but `kv_b_proj`, which attention absorbs."""
    hidden, bias = shape.hidden, config.flag("attention_bias", False)
    mlp_bias = variant.mlp_bias_is_optional and config.flag("mlp_bias", False)

    def mlp(name: str, inner: int, biased: bool) -> Iterator[LinearSpec]:
        yield LinearSpec(f"{name}.gate_proj", inner, hidden, biased)
        yield LinearSpec(f"{name}.up_proj", inner, hidden, biased)
        yield LinearSpec(f"{name}.down_proj", hidden, inner, biased)

    for layer, (inner, routed) in enumerate(zip(shape.inner, shape.routed, strict=True)):
        attention = f"model.layers.{layer}.self_attn"
        for name, outputs in shape.from_hidden.items():
            biased = bias and name in ("q_a_proj", "kv_a_proj_with_mqa")
            yield LinearSpec(f"{attention}.{name}", outputs, hidden, biased)
        for name, outputs in shape.from_query_rank.items():
            yield LinearSpec(f"{attention}.{name}", outputs, shape.query_rank or 0)
        yield LinearSpec(f"{attention}.o_proj", hidden, shape.values, bias)
        if inner:
            yield from mlp(shape.mlp(layer), inner, mlp_bias)
        if routed and shape.experts:
            for expert in range(shape.experts.count):
                name = f"model.layers.{layer}.mlp.experts.{expert}"
                yield from mlp(name, shape.experts.inner, biased=False)
