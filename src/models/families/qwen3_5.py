"""Qwen3.5 and Qwen3-Next: three layers of the gated delta rule to one of gated attention."""

from collections.abc import Callable
from functools import partial

from ...domain.model.recurrent import ScanSpec
from ..config import Config
from ..family import family, multimodal
from ..graph.builder import Scope, Value, silu
from ..graph.recurrent import causal_conv, delta_rule, gated_norm, sigmoid_gated
from ..layers.attention import FULL
from ..layers.experts import read_experts
from ..layers.hybrid import LINEAR, hybrid_layers
from ..layers.mlp import gated_mlp
from ..layers.predictors import predictor_input
from ..rope.settings import read_rope
from ..rope.tables import Rope
from ..vision.qwen3_5 import Qwen35Vision
from .qwen_moe import add_gated_shared_expert

DENSE = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "num_attention_heads": 16,
    "num_hidden_layers": 32,
}
MOE = DENSE | {
    "num_key_value_heads": 2,
    "num_hidden_layers": 40,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "num_experts": 256,
    "num_experts_per_tok": 8,
}
NEXT = MOE | {
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
    "norm_topk_prob": True,
}

Projections = Callable[[Scope, Value, ScanSpec], list[Value]]
"""Gives q, k, v, the norm's gate z, beta and dt."""


@family("qwen3_5_text", "Qwen3_5ForCausalLM", DENSE)
def qwen3_5(model: Scope, config: Config) -> Value:
    model.also_stored_as("model.language_model")
    return _forward(model, config, _by_kind, routes=lambda layer: False)


@family("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", MOE)
def qwen3_5_moe(model: Scope, config: Config) -> Value:
    model.also_stored_as("model.language_model")
    return _forward(model, config, _by_kind, routes=lambda layer: True)


@family("qwen3_next", "Qwen3NextForCausalLM", NEXT)
def qwen3_next(model: Scope, config: Config) -> Value:
    dense, every = config.counts("mlp_only_layers"), config.count("decoder_sparse_step", 1)
    return _forward(
        model,
        config,
        partial(_by_key_head, qkv_apart=config.flag("gguf_qkv_apart", False)),
        routes=lambda layer: layer not in dense and (layer + 1) % every == 0,
        normalized=config.flag("norm_topk_prob", False),
    )


qwen3_5_multimodal = multimodal(
    "qwen3_5", "Qwen3_5ForConditionalGeneration", qwen3_5, vision=Qwen35Vision
)
qwen3_5_moe_multimodal = multimodal(
    "qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", qwen3_5_moe, vision=Qwen35Vision
)


def _forward(
    model: Scope,
    config: Config,
    project: Projections,
    *,
    routes: Callable[[int], bool],
    normalized: bool = True,
) -> Value:
    config.choice("hidden_act", ("silu", "swish"), "silu")
    rope, period = read_rope(config, partial=True), config.count("full_attention_interval", 4)
    kinds = hybrid_layers(
        config, [LINEAR if (n + 1) % period else FULL for n in range(config.depth)]
    )

    def block(layer: Scope, x: Value, index: int, kind: str) -> Value:
        h = layer.rms_norm("input_layernorm", x, config.eps, offset=1)
        if kind == FULL:
            x += _gated_attention(layer / "self_attn", h, config, rope)
        else:
            x += _gated_delta_net(layer / "linear_attn", h, config, project)
        h = layer.rms_norm("post_attention_layernorm", x, config.eps, offset=1)
        if routes(index):
            routed = read_experts(config, ("num_experts",), normalized=normalized)
            return add_gated_shared_expert(x, layer / "mlp", h, routed, config)
        return x + gated_mlp(layer / "mlp", h, config.intermediate_size, silu)

    def predictor(model: Scope) -> Value:
        mtp, norms = model.beside("mtp"), ("pre_fc_norm_embedding", "pre_fc_norm_hidden")
        x = mtp.linear(
            "fc", predictor_input(model, config, mtp, norms, offset=1), config.hidden_size
        )
        x = block(mtp / "layers" / 0, x, config.depth, FULL)
        return model.head(mtp.rms_norm("norm", x, config.eps, offset=1), config.vocab_size)

    model.beside("mtp").skip()
    model.predicts_with(predictor)
    x = model.embedding("embed_tokens", config.vocab_size, config.hidden_size)
    for index, (layer, kind) in enumerate(zip(model.layers(config.depth), kinds, strict=True)):
        x = block(layer, x, index, kind)
    return model.head(model.rms_norm("norm", x, config.eps, offset=1), config.vocab_size)


def _gated_attention(scope: Scope, x: Value, config: Config, rope: Rope) -> Value:
    size, bias = config.head_size, config.flag("attention_bias", False)
    # q_proj has each head's gate after its query. The gates are taken last, to keep q, k and v
    # side by side.
    widths = [config.heads * size] * 2
    q_proj = partial(scope.stacked_linear, "q_proj", x, widths, bias=bias, runs=config.heads)
    q, _ = q_proj()
    k, v = (scope.linear(n, x, config.kv_heads * size, bias=bias) for n in ("k_proj", "v_proj"))
    _, gate = q_proj()
    q = scope.rms_norm("q_norm", q, config.eps, offset=1, head_size=size)
    k = scope.rms_norm("k_norm", k, config.eps, offset=1, head_size=size)
    mixed = sigmoid_gated(scope.attend(q, k, v, rope), gate)
    return scope.linear("o_proj", mixed, x.width, bias=bias)


def _gated_delta_net(scope: Scope, x: Value, config: Config, project: Projections) -> Value:
    spec = ScanSpec(
        heads=config.count("linear_num_value_heads"),
        key_heads=config.count("linear_num_key_heads"),
        key_size=config.count("linear_key_head_dim"),
        value_size=config.count("linear_value_head_dim"),
        tiled=config.flag("gguf_tiled_value_heads", False),
    )
    *qkv, z, beta, dt = project(scope, x, spec)
    q, k, v = causal_conv(scope / "conv1d", qkv, config.count("linear_conv_kernel_dim", low=2))
    y = delta_rule(scope, q, k, v, dt, beta, spec)
    y = gated_norm(scope / "norm", y, z, spec.value_size, config.eps)
    return scope.linear("out_proj", y, x.width)


def _by_kind(scope: Scope, x: Value, spec: ScanSpec) -> list[Value]:
    qkvz = _qkv_and_z(scope, x, spec)
    return [*qkvz, *(scope.linear(name, x, spec.heads) for name in ("in_proj_b", "in_proj_a"))]


def _by_key_head(scope: Scope, x: Value, spec: ScanSpec, *, qkv_apart: bool) -> list[Value]:
    """Qwen3-Next stores together all the rows that go with one key head."""
    stacked = partial(scope.stacked_linear, runs=spec.key_heads)
    widths = [spec.key_width, spec.key_width, spec.value_width, spec.value_width]
    qkvz = _qkv_and_z(scope, x, spec) if qkv_apart else stacked("in_proj_qkvz", x, widths)
    return [*qkvz, *stacked("in_proj_ba", x, [spec.heads] * 2)]


def _qkv_and_z(scope: Scope, x: Value, spec: ScanSpec) -> list[Value]:
    qkv = scope.stacked_linear("in_proj_qkv", x, [spec.key_width, spec.key_width, spec.value_width])
    return [*qkv, scope.linear("in_proj_z", x, spec.value_width)]
