"""What llama.cpp's converter does to a family, as data from which it can be undone."""

from collections.abc import Callable, Mapping

import attrs

from .header import Stored
from .settings import Settings

Config = dict[str, object]

_LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
EXPERT_NAMES = {
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
}


@attrs.frozen
class Conversion:
    """The sizes, the rope and the tensor names that llama.cpp gives most families are implied."""

    model_type: str
    class_name: str
    settings: Callable[[Settings], Config] = lambda file: {}
    """The other keys of `config.json`. They replace the implied ones."""
    names: Mapping[str, str] = attrs.Factory(dict)
    """A layer's other tensors: llama.cpp's name to transformers'. `*` is an expert's number."""
    permuted: bool = attrs.field(kw_only=True)
    """The converter interleaves the two halves of each head of q and k, as it does Llama's."""
    norm_shift: float = attrs.field(default=0, kw_only=True)
    """What it adds to every norm's weights."""
    layers: str = attrs.field(default="model.layers", kw_only=True)
    """The module that holds the layers."""
    outer_names: Mapping[str, str] = attrs.field(factory=dict, kw_only=True)
    """As `names`, for tensors of no layer."""
    by_layer: tuple[str, ...] = attrs.field(default=(), kw_only=True)
    """The settings that may list a value for each layer. Implied keys take the first not 0."""
    parts: Callable[[Settings, int, str, Stored], Mapping[str, int]] = attrs.field(
        default=lambda file, layer, stem, tensor: {}, kw_only=True
    )
    """For a tensor that the converter joined from several: their names and rows, in order."""

    @property
    def layer_names(self) -> dict[str, str]:
        return {**_LAYER_NAMES, **self.names}

    def config(self, file: Settings) -> Config:
        usual = file.of_layer(None, self.by_layer).usual()
        return named(self.model_type, self.class_name) | usual | self.settings(file)


def named(model_type: str, class_name: str) -> Config:
    return {"model_type": model_type, "architectures": [class_name]}
