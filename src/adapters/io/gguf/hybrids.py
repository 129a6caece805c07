"""The conversions of the families with recurrent layers."""

import functools

from .conversion import EXPERT_NAMES, Config, Conversion
from .header import Stored
from .mixtures import QWEN_NAMES, grouped_experts
from .settings import Settings

_KV_HEADS, _WIDTHS = "attention.head_count_kv", "feed_forward_length"


def _has(file: Settings, layer: int, stem: str) -> bool:
    return f"blk.{layer}.{stem}.weight" in file.tensors


def _anywhere(file: Settings, ending: str) -> bool:
    return any(name.endswith(f".{ending}") for name in file.tensors)


def _kinds(file: Settings, **stems: str) -> list[str]:
    """Each layer's: the first whose tensor it has. The others attend."""
    return [
        next((kind for kind, stem in stems.items() if _has(file, layer, stem)), "full_attention")
        for layer in range(file.depth)
    ]


def _head_size(file: Settings) -> int:
    return file.size("ssm.inner_size") // file.size("ssm.time_step_rank")


def _qwen(file: Settings) -> Config:
    config: Config = {
        "layer_types": _kinds(file, linear_attention="ssm_conv1d"),
        "partial_rotary_factor": file.size("rope.dimension_count") / file.head_size,
        "attention_bias": _anywhere(file, "attn_output.bias"),
        "linear_conv_kernel_dim": file.size("ssm.conv_kernel"),
        "linear_key_head_dim": file.size("ssm.state_size"),
        "linear_value_head_dim": _head_size(file),
        "linear_num_key_heads": file.size("ssm.group_count"),
        "linear_num_value_heads": file.size("ssm.time_step_rank"),
    }
    if not file.raw("expert_count"):
        return config
    return config | {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.count("expert_used_count"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.count("expert_shared_feed_forward_length"),
    }


def _qwen3_5(file: Settings) -> Config:
    """The value heads stay in the file's order: moving them would cut the output layer's blocks."""
    tiled = file.size("ssm.group_count") != file.size("ssm.time_step_rank")
    return _qwen(file) | {"gguf_tiled_value_heads": tiled}


def _qwen3_next(file: Settings) -> Config:
    """Only the first files keep q, k, v and z in one tensor."""
    dense = [layer for layer in range(file.depth) if _has(file, layer, "ffn_down")]
    return _qwen(file) | {
        "gguf_qkv_apart": not _anywhere(file, "ssm_in.weight"),
        "mlp_only_layers": dense,
    }


def _qwen_parts(file: Settings, layer: int, stem: str, tensor: Stored) -> dict[str, int]:
    if stem == "attn_qkv_gate":
        gate = file.size("ssm.inner_size")
        return {"attn_qkv": tensor.shape[0] - gate, "attn_gate": gate}
    if stem == "ssm_beta_alpha":
        return dict.fromkeys(("ssm_beta", "ssm_alpha"), file.size("ssm.time_step_rank"))
    if stem == "attn_qkv" and not _has(file, layer, "ssm_conv1d"):
        keys = file.kv_heads * file.head_size
        return {"attn_q": 2 * file.heads * file.head_size, "attn_k": keys, "attn_v": keys}
    return {}


def _lfm2(file: Settings) -> Config:
    return {
        "layer_types": _kinds(file, conv="shortconv.conv"),
        "norm_eps": file.eps,
        "conv_L_cache": file.size("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(file: Settings) -> Config:
    return _lfm2(file) | {
        "num_dense_layers": file.count("leading_dense_block_count", 0, low=0),
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.count("expert_used_count"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "routed_scaling_factor": file.number("expert_weights_scale", 1),
        "use_expert_bias": _anywhere(file, "exp_probs_b.bias"),
    }


def _nemotron_h(file: Settings) -> Config:
    kinds = _kinds(file, linear_attention="ssm_conv1d", moe="ffn_gate_inp", mlp="ffn_down")
    config: Config = {
        "layers_block_type": kinds,
        "layer_norm_epsilon": file.eps,
        "conv_kernel": file.size("ssm.conv_kernel"),
        "ssm_state_size": file.size("ssm.state_size"),
        "n_groups": file.size("ssm.group_count"),
        "mamba_num_heads": file.size("ssm.time_step_rank"),
        "mamba_head_dim": _head_size(file),
        "use_conv_bias": _anywhere(file, "ssm_conv1d.bias"),
        "use_bias": _anywhere(file, "ssm_in.bias"),
        "mlp_bias": _anywhere(file, "ffn_down.bias") or _anywhere(file, "ffn_down_shexp.bias"),
    }
    if "mlp" in kinds:  # the converter may give its width as 0
        down = file.tensors[f"blk.{kinds.index('mlp')}.ffn_down.weight"]
        config["intermediate_size"] = down.shape[-1]
    if "moe" not in kinds:
        return config
    shared = file.count("expert_shared_feed_forward_length")
    return config | grouped_experts(file) | {"moe_shared_expert_intermediate_size": shared}


def _within(module: str, names: dict[str, str]) -> dict[str, str]:
    return {stem: f"{module}.{name}" for stem, name in names.items()}


_SSM_NAMES = {
    "ssm_a": "A_log",
    "ssm_dt.bias": "dt_bias",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_DELTA_NAMES = _SSM_NAMES | {
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_beta": "in_proj_b",
    "ssm_alpha": "in_proj_a",
    "ssm_in": "in_proj_qkvz",
    "ssm_ba": "in_proj_ba",
}
_LFM2_NAMES = {
    "attn_norm": "operator_norm",
    "ffn_norm": "ffn_norm",
    "attn_q_norm": "self_attn.q_layernorm",
    "attn_k_norm": "self_attn.k_layernorm",
    "attn_output": "self_attn.out_proj",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **{f"shortconv.{name}": f"conv.{name}" for name in ("in_proj", "conv", "out_proj")},
    **{
        f"ffn_{stem}{ending}": f"feed_forward.{expert}{name}"
        for stem, name in (("gate", "w1"), ("up", "w3"), ("down", "w2"))
        for ending, expert in (("", ""), ("_exps", "experts.*."))
    },
}
_MIXER_NAMES = {
    **_SSM_NAMES,
    **{stem: name.removeprefix("mlp.") for stem, name in EXPERT_NAMES.items()},
    **{f"attn_{name}": f"{name}_proj" for name in "qkv"},
    "attn_output": "o_proj",
    "ssm_in": "in_proj",
    "ssm_d": "D",
    "ffn_up": "up_proj",
    "ffn_down": "down_proj",
}

_qwen_conversion = functools.partial(
    Conversion,
    names=QWEN_NAMES | _within("linear_attn", _DELTA_NAMES),
    permuted=False,
    norm_shift=1,
    parts=_qwen_parts,
)
_lfm2_conversion = functools.partial(
    Conversion,
    names=_LFM2_NAMES,
    permuted=False,
    outer_names=dict.fromkeys(("token_embd_norm", "output_norm"), "model.embedding_norm"),
    by_layer=(_KV_HEADS,),
)
# With no rope, the order within the heads of q and k changes no score.
_NEMOTRON_H = Conversion(
    "nemotron_h",
    "NemotronHForCausalLM",
    _nemotron_h,
    {"attn_norm": "norm"} | _within("mixer", _MIXER_NAMES),
    permuted=False,
    outer_names={"token_embd": "model.embeddings", "output_norm": "model.norm_f"},
    by_layer=(_KV_HEADS, _WIDTHS),
)

HYBRIDS = {
    "lfm2": _lfm2_conversion("lfm2", "Lfm2ForCausalLM", _lfm2),
    "lfm2moe": _lfm2_conversion("lfm2_moe", "Lfm2MoeForCausalLM", _lfm2_moe),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "qwen35": _qwen_conversion("qwen3_5_text", "Qwen3_5ForCausalLM", _qwen3_5),
    "qwen35moe": _qwen_conversion("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", _qwen3_5),
    "qwen3next": _qwen_conversion("qwen3_next", "Qwen3NextForCausalLM", _qwen3_next),
}
