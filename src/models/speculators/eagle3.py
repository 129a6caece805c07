"""EAGLE-3, as the speculators library saves it: a Llama or Qwen3 layer on three hidden states."""

from functools import partial

import attrs

from ...domain.errors import HexinferError
from ...domain.json_fields import Fields
from ...domain.planning.draft import DraftSpec
from ...domain.speculation.config import EAGLE3
from ..architecture import Architecture
from ..config import Config
from ..graph.builder import Scope, Value
from ..graph.speculator import (
    HiddenState,
    concat,
    layer_inputs,
    or_own_state,
    reduced_head,
    target_states,
)
from ..layers.attention import layer_types, qkv, window_of
from ..layers.mlp import activation, gated_mlp
from ..rope.settings import read_rope
from .speculator import Speculator

_DEFAULTS = {
    "llama": {"max_position_embeddings": 2048},
    "qwen3": {"max_position_embeddings": 32_768, "head_dim": 128},
}
_RENAMES = (("lm_head", "lm_head"), ("", "model."))


def forward(model: Scope, config: Config, head: Fields, states: int) -> Value:
    eps, rope, width = config.eps, read_rope(config), config.hidden_size
    bias = config.flag("attention_bias", False)
    # The target's table serves where the head has none, or a frozen copy.
    (model / "embed_tokens").skip()

    tokens = model.embedding("embed_tokens", config.vocab_size, width)
    read = target_states(tokens, states, width)
    if head.flag("fc_norm", False):
        read = [model.rms_norm(f"fc_norm.{index}", x, eps) for index, x in enumerate(read)]
    x = concat(read)
    if head.flag("norm_before_fc", False):
        x = model.rms_norm("input_norm", x, eps)
    x = or_own_state(model.linear("fc", x, width))
    kinds = layer_types(config, lambda _: False)
    for index, (layer, kind) in enumerate(zip(model.layers(config.depth), kinds, strict=True)):
        h, attention = (
            layer.rms_norm("input_layernorm", x if index else tokens, eps),
            layer / "self_attn",
        )
        if not index:
            normed = layer.rms_norm("hidden_norm", x, eps)
            h, x = concat([h, normed]), normed if head.flag("norm_before_residual", False) else x
        q, k, v = qkv(attention, h, config, bias=bias)
        if config.text("model_type", "qwen3") == "qwen3":
            q = attention.rms_norm("q_norm", q, eps, head_size=config.head_size)
            k = attention.rms_norm("k_norm", k, eps, head_size=config.head_size)
        mixed = attention.attend(q, k, v, rope, window=window_of(config, kind))
        x += attention.linear("o_proj", mixed, width, bias=bias)
        h = layer.rms_norm("post_attention_layernorm", x, eps)
        x += gated_mlp(
            layer / "mlp",
            h,
            config.intermediate_size,
            activation(config),
            bias=config.flag("mlp_bias", False),
        )
    x, drafted = model.rms_norm("norm", x, eps), head.count("draft_vocab_size", 32_000)
    if drafted == config.vocab_size:
        return model.head(x, drafted)
    return reduced_head(x, config.vocab_size, drafted, "model.d2t")


def read_eagle3(head: Fields, target: Architecture) -> Speculator:
    layer = head.section("transformer_layer_config")
    kept = {
        key: head[key] for key in ("dtype", "torch_dtype", "quantization_config") if key in head
    }
    config = Fields(
        {**layer, **kept, "architectures": ["EAGLE-3"], "tie_word_embeddings": False}, layer.source
    )
    defaults = _DEFAULTS[layer.choice("model_type", _DEFAULTS, "qwen3")]
    layers = _layers_read(head, target)
    own = Architecture(config, partial(forward, head=head, states=len(layers)), defaults)
    sizes, wanted = ((each.hidden_size, each.vocab_size) for each in (own.spec, target.spec))
    if sizes != wanted:
        raise HexinferError(
            f"The EAGLE-3 head is for a width of {sizes[0]:,} and {sizes[1]:,} tokens, and the "
            f"model has {wanted[0]:,} and {wanted[1]:,}. Use a head that was trained for it."
        )
    model = attrs.evolve(own.spec, quantization=own.spec.quantization.with_renames(_RENAMES))
    # Rope is relative, and a head was never trained near the limit that it copied or assumed.
    model = attrs.evolve(model, max_positions=target.spec.max_positions)
    trained = head.flag("embed_requires_grad", False)
    unused = (*own.graph.unused, "model.t2d", "model.d2t", "model.verifier_")
    return Speculator(
        spec=DraftSpec(method=EAGLE3, model=model, states_read=len(layers), own_embedding=trained),
        graph=attrs.evolve(own.graph, renames=_RENAMES, unused=unused),
        reads=tuple(map(HiddenState, layers)),
        passes_on=HiddenState(-1, normed=head.flag("norm_output", False)),
    )


def _layers_read(head: Fields, target: Architecture) -> tuple[int, ...]:
    depth, key = len(layer_inputs(target.graph)) - 1, "eagle_aux_hidden_state_layer_ids"
    if not depth:
        raise HexinferError(
            f"{target.spec.architecture} has no input_layernorm, at which an EAGLE-3 head would "
            "read each layer. Use a draft model."
        )
    layers = head.counts(key) or (2, depth // 2, depth - 3)
    if not all(0 <= layer <= depth for layer in layers):
        raise head.refusal(key, f"must name layers from 0 to {depth}, which is the model's depth")
    return layers
