"""Gemma 4: global layers with wider heads, and by size shared KV, per-layer inputs or experts."""

import functools
import math
from typing import NamedTuple

from ...domain.json_fields import Fields
from ..config import Config
from ..family import family, multimodal
from ..graph.builder import Scope, Value, gelu_tanh, softcap
from ..layers.attention import FULL, SLIDING, layer_types, window_of
from ..layers.experts import read_experts
from ..layers.mlp import gated_mlp
from ..loading.stored_experts import ExpertNames
from ..rope.settings import build_rope, proportional_rope, rope_type
from ..rope.tables import Rope
from ..vision.gemma4 import Gemma4Vision

DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
}
_ROPES = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")
_EXPERT_NAMES = ExpertNames(router="router.proj")


class _Heads(NamedTuple):
    """A layer shares the KV of the last one with the same."""

    kind: str
    size: int
    kv_heads: int


@family("gemma4_text", "Gemma4ForCausalLM", DEFAULTS, per_layer_config=True)
def gemma4(model: Scope, config: Config) -> Value:
    if config.raw("use_bidirectional_attention") not in (None, "vision"):
        raise config.refusal("use_bidirectional_attention", "must be null or vision")
    config.choice("hidden_activation", ("gelu_pytorch_tanh", "gelu_new"))
    model.overflows_float16()
    width, eps, bias = config.hidden_size, config.eps, config.flag("attention_bias", False)
    first_sharing = config.depth - config.count("num_kv_shared_layers", 0, low=0)
    rope_of = functools.cache(functools.partial(_rope, config))
    attended: dict[_Heads, Value] = {}

    def attend(scope: Scope, x: Value, heads: _Heads, *, shares: bool) -> Value:
        q = scope.linear("q_proj", x, config.heads * heads.size, bias=bias)
        q = scope.rms_norm("q_norm", q, eps, head_size=heads.size)
        if shares:
            if heads not in attended:
                raise config.refusal("num_kv_shared_layers", "must spare a layer of each kind")
            for name in ("k_proj", "v_proj", "k_norm"):
                (scope / name).skip()  # published checkpoints have them
            return scope.attend_shared(q, attended[heads])
        k_as_v = heads.kind == FULL and config.flag("attention_k_eq_v", False)
        k, v = (
            scope.linear(name, x, heads.kv_heads * heads.size, bias=bias)
            for name in ("k_proj", "k_proj" if k_as_v else "v_proj")
        )
        k = scope.rms_norm("k_norm", k, eps, head_size=heads.size)
        rope, window = rope_of(heads.kind, heads.size), window_of(config, heads.kind)
        attended[heads] = scope.attend(q, k, v, rope, window=window, scale=1.0, value_eps=eps)
        return attended[heads]

    x = model.embedding("embed_tokens", config.vocab_size, width, scale=math.sqrt(width))
    inputs, layers = _per_layer_inputs(model, x, config), model.layers(config.depth)
    for index, (layer, heads) in enumerate(zip(layers, _heads(config), strict=True)):
        shares = index >= first_sharing
        h = layer.rms_norm("input_layernorm", x, eps)
        h = attend(layer / "self_attn", h, heads, shares=shares)
        h = (layer / "self_attn").linear("o_proj", h, width, bias=bias)
        x += layer.rms_norm("post_attention_layernorm", h, eps)
        h = _feed_forward(layer, x, config, shares=shares)
        x += layer.rms_norm("post_feedforward_layernorm", h, eps)
        if inputs:
            gate = layer.linear("per_layer_input_gate", x, inputs[index].width)
            h = layer.linear("per_layer_projection", gelu_tanh(gate) * inputs[index], width)
            x += layer.rms_norm("post_per_layer_input_norm", h, 2 * eps)
        x = layer.scaled("layer_scalar", x)
    logits = model.head(model.rms_norm("norm", x, eps), config.vocab_size)
    return softcap(logits, config.optional_number("final_logit_softcapping"))


gemma4_multimodal = multimodal(
    "gemma4", "Gemma4ForConditionalGeneration", gemma4, vision=Gemma4Vision
)


def _feed_forward(layer: Scope, x: Value, config: Config, *, shares: bool) -> Value:
    def norm(name: str, value: Value) -> Value:
        return layer.rms_norm(name, value, config.eps)

    double = shares and config.flag("use_double_wide_mlp", False)
    inner = config.intermediate_size * (2 if double else 1)
    dense = gated_mlp(layer / "mlp", norm("pre_feedforward_layernorm", x), inner, gelu_tanh)
    if not config.flag("enable_moe_block", False):
        return dense
    spec = read_experts(
        config, ("num_experts",), normalized=True, gelu=True, chosen_key="top_k_experts"
    )
    dense = norm("post_feedforward_layernorm_1", dense)
    routed = layer.experts(norm("pre_feedforward_layernorm_2", x), spec, _EXPERT_NAMES)
    return dense + norm("post_feedforward_layernorm_2", routed)


def _per_layer_inputs(model: Scope, x: Value, config: Config) -> list[Value]:
    """Each is sqrt(2) times transformers'.

    To divide a norm's input by `c` is to multiply its eps by `c * c`. That takes in this factor
    in each layer, and here the projection's, the root of the hidden size.
    """
    if not (size := config.count("hidden_size_per_layer_input", 0, low=0)):
        return []
    if (vocabulary := config.count("vocab_size_per_layer_input")) < config.vocab_size:
        raise config.refusal("vocab_size_per_layer_input", "must be at least vocab_size")
    sizes, eps = [size] * config.depth, config.eps * x.width
    rows = model.embeddings("embed_tokens_per_layer", vocabulary, sizes, scale=math.sqrt(size))
    projections = model.stacked_linear("per_layer_model_projection", x, sizes)
    return [
        row + model.rms_norm("per_layer_projection_norm", projection, eps)
        for row, projection in zip(rows, projections, strict=True)
    ]


def _heads(config: Config) -> list[_Heads]:
    # transformers makes the last layer global, whatever the config says.
    kinds = [*layer_types(config, lambda layer: (layer + 1) % 6 != 0)[:-1], FULL]
    changes = _changes_by_layer(config, kinds)
    layers = (config.updated(changes.get(index, {})) for index in range(config.depth))
    return [
        _Heads(kind, layer.head_size, layer.kv_heads)
        for kind, layer in zip(kinds, layers, strict=True)
    ]


def _changes_by_layer(config: Config, kinds: list[str]) -> dict[int, dict[str, object]]:
    """A `per_layer_config`, even a null, overrules the keys for the global layers."""
    if "per_layer_config" not in config:
        wide: dict[str, object] = {"head_dim": config.count("global_head_dim")}
        if config.flag("attention_k_eq_v", False) and config.has("num_global_key_value_heads"):
            wide["num_key_value_heads"] = config.count("num_global_key_value_heads")
        return {index: wide for index, kind in enumerate(kinds) if kind == FULL}
    given, changes = config.section("per_layer_config"), {}
    for key in given:
        own = given.section(key)
        others = (name for name in own if name not in _BY_LAYER)
        if not (str(key).isdecimal() and int(key) < config.depth) or any(
            own[name] != config.raw(name) for name in others
        ):
            rule = f"may only give layers, by index, their own {' and '.join(_BY_LAYER)}"
            raise config.refusal("per_layer_config", rule)
        changes[int(key)] = dict(own)
    return changes


def _rope(config: Config, kind: str, head_size: int) -> Rope:
    if config.has("rope_scaling"):
        raise config.refusal("rope_scaling", "must be left out: use rope_parameters")
    ropes = config.section("rope_parameters") or Fields(_ROPES, config.source)
    if not (own := ropes.section(kind)):
        raise config.refusal("rope_parameters", f"must have {kind}")
    rope = Fields(
        {"partial_rotary_factor": config.raw("partial_rotary_factor"), **own}
        | {"truncate": ropes.get("truncate", True)},  # transformers looks for it only there
        own.source,
    )
    if rope_type(rope) == "proportional":
        return proportional_rope(config, rope, head_size)
    return build_rope(config, rope, head_size, partial=False)
