"""Gemma 4's conversion."""

from .conversion import Config, Conversion
from .settings import Settings

_WIDTHS, _KV_HEADS = "feed_forward_length", "attention.head_count_kv"
_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_exps.weight": "experts.*.gate_proj.weight",
    "ffn_up_exps.weight": "experts.*.up_proj.weight",
    "ffn_down_exps.weight": "experts.*.down_proj.weight",
}
_OUTER_NAMES = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}


def _settings(file: Settings) -> Config:
    """The keys that end in `_swa` are the windowed layers', and the plain ones the others'."""
    kinds, layers = file.layer_types(6), range(file.depth)
    if kinds[-1:] != ["full_attention"]:
        raise file.refusal("attention.sliding_window_pattern", "must end with a global layer")
    sizes = {"full_attention": file.head_size}
    sizes["sliding_attention"] = file.size("attention.key_length_swa")
    for key, size in zip(("", "_swa"), sizes.values(), strict=True):
        if file.count(f"rope.dimension_count{key}", size) != size:
            raise file.refusal(f"rope.dimension_count{key}", f"must be the head's size, {size}")
    by_layer = [file.of_layer(layer, (_WIDTHS, _KV_HEADS)) for layer in layers]
    shared = file.count("attention.shared_kv_layers", 0, low=0)
    first_global = f"blk.{kinds.index('full_attention')}"
    windowed_rope = {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 1e4)}
    config: Config = {
        "layer_types": kinds,
        "rope_parameters": {"full_attention": file.rope(), "sliding_attention": windowed_rope},
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": layer.kv_heads}
            for index, kind, layer in zip(layers, kinds, by_layer, strict=False)
        },
        "attention_k_eq_v": f"{first_global}.attn_v.weight" not in file.tensors,
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": by_layer[-1].count(_WIDTHS) != by_layer[0].count(_WIDTHS),
        "hidden_size_per_layer_input": file.count("embedding_length_per_layer_input", 0, low=0),
        **file.renamed(final_logit_softcapping="final_logit_softcapping"),
    }
    if table := file.tensors.get("per_layer_token_embd.weight"):
        config["vocab_size_per_layer_input"] = table.shape[0]
    if "blk.0.ffn_gate_inp.weight" in file.tensors:
        config |= {
            "enable_moe_block": True,
            "num_experts": file.size("expert_count"),
            "top_k_experts": file.count("expert_used_count"),
            "moe_intermediate_size": file.count("expert_feed_forward_length"),
        }
    return config


GEMMA_4 = Conversion(
    "gemma4_text",
    "Gemma4ForCausalLM",
    _settings,
    _NAMES,
    permuted=False,
    outer_names=_OUTER_NAMES,
    by_layer=(_WIDTHS, _KV_HEADS),
)
