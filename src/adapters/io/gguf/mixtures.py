"""The conversions of the families with experts, and of Youtu, which shares DeepSeek's."""

from .conversion import EXPERT_NAMES, Config, Conversion, named
from .settings import Settings


def mixtral(file: Settings) -> Config:
    return named("mixtral", "MixtralForCausalLM") | _experts(file)


def _experts(file: Settings) -> Config:
    return {
        "num_experts": file.size("expert_count"),
        "num_experts_per_tok": file.count("expert_used_count"),
    }


def _qwen(file: Settings) -> Config:
    """The first files have no width for the experts. Those chosen then add up to the dense one."""
    share = file.count("feed_forward_length") // file.count("expert_used_count")
    inner = file.count("expert_feed_forward_length", share)
    return _experts(file) | {"moe_intermediate_size": inner}


def _qwen2(file: Settings) -> Config:
    inner = file.count("expert_shared_feed_forward_length", file.count("feed_forward_length"))
    biased = "blk.0.attn_q.bias" in file.tensors
    return _qwen(file) | {"shared_expert_intermediate_size": inner, "qkv_bias": biased}


def _qwen3(file: Settings) -> Config:
    """No file says whether to normalise. Every published model does."""
    return _qwen(file) | {"norm_topk_prob": True}


def _minimax(file: Settings) -> Config:
    return _experts(file) | {"rotary_dim": file.size("rope.dimension_count")}


def _gpt_oss(file: Settings) -> Config:
    """Older files do not say whether YaRN's range is rounded. In the published models it is not."""
    rope = {"truncate": False} | file.rope()
    if file.number("rope.freq_base_swa", 0, zero=True) not in (0, rope["rope_theta"]):
        raise file.refusal("rope.freq_base_swa", "must be rope.freq_base: all layers have one rope")
    return _experts(file) | {
        "intermediate_size": file.count("expert_feed_forward_length"),
        "layer_types": file.layer_types(2),
        "rope_parameters": rope,
    }


def _glm(file: Settings) -> Config:
    if file.has("rope.dimension_sections"):
        raise file.refusal("rope.dimension_sections", "must be absent: only text models run")
    return grouped_experts(file) | {
        "partial_rotary_factor": file.size("rope.dimension_count") / file.head_size,
        "attention_bias": "blk.0.attn_q.bias" in file.tensors,
        "use_qk_norm": "blk.0.attn_q_norm.weight" in file.tensors,
    }


def _deepseek(file: Settings) -> Config:
    if file.has("attention.temperature_scale"):
        raise file.refusal("attention.temperature_scale", "must be absent with latent attention")
    rotary, rope = file.size("rope.dimension_count"), file.rope()
    if weight := file.number("rope.scaling.yarn_log_multiplier", 0, zero=True):
        rope |= dict.fromkeys(("mscale", "mscale_all_dim"), round(10 * weight, 6))
    # Newer files give the plain keys to the absorbed form.
    suffix = "_mla" if file.has("attention.key_length_mla") else ""
    return {
        "rope_parameters": rope,
        "q_lora_rank": file.count("attention.q_lora_rank", 0, low=0) or None,
        "kv_lora_rank": file.size("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotary,
        "qk_nope_head_dim": file.size(f"attention.key_length{suffix}") - rotary,
        "v_head_dim": file.size(f"attention.value_length{suffix}"),
    }


def _deepseek_experts(file: Settings) -> Config:
    """Older files leave the groups out. These are V2's and V3's."""
    groups = {160: (8, 3), 256: (8, 4)}.get(file.size("expert_count"), (1, 1))
    return grouped_experts(file, *groups)


def grouped_experts(file: Settings, groups: int = 1, chosen: int = 1) -> Config:
    return {
        "first_k_dense_replace": file.count("leading_dense_block_count", 0, low=0),
        "num_nextn_predict_layers": 0,
        "n_routed_experts": file.size("expert_count"),
        "num_experts_per_tok": file.count("expert_used_count"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "n_shared_experts": file.count("expert_shared_count", 0, low=0),
        "routed_scaling_factor": file.number("expert_weights_scale", 1),
        "norm_topk_prob": file.flag("expert_weights_norm", False),
        "topk_method": "group_limited_greedy",
        "n_group": file.count("expert_group_count", groups),
        "topk_group": file.count("expert_group_used_count", chosen),
    }


def _deepseek2(file: Settings) -> Config:
    if not file.raw("expert_count"):
        return _deepseek(file) | named("youtu", "YoutuForCausalLM")
    config = _deepseek(file) | _deepseek_experts(file)
    biased = any(name.endswith("exp_probs_b.bias") for name in file.tensors)
    gate = file.count("expert_gating_func", 0, low=0) or (_SIGMOID if biased else _SOFTMAX)
    if gate not in (_SOFTMAX, _SIGMOID):
        raise file.refusal("expert_gating_func", "must be 1 for softmax or 2 for sigmoid")
    return config | (named("deepseek_v2", "DeepseekV2ForCausalLM") if gate == _SOFTMAX else {})


def _deepseek32(file: Settings) -> Config:
    return {
        **_deepseek(file),
        **_deepseek_experts(file),
        "index_n_heads": file.size("attention.indexer.head_count"),
        "index_head_dim": file.size("attention.indexer.key_length"),
        "index_topk": file.count("attention.indexer.top_k"),
    }


_SOFTMAX, _SIGMOID = 1, 2
MIXTRAL_NAMES = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "exp_probs_b.bias": "block_sparse_moe.e_score_correction_bias",
    "ffn_gate_exps": "block_sparse_moe.experts.*.w1",
    "ffn_up_exps": "block_sparse_moe.experts.*.w3",
    "ffn_down_exps": "block_sparse_moe.experts.*.w2",
}
QWEN_NAMES = EXPERT_NAMES | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}
_GPT_OSS_NAMES = EXPERT_NAMES | {
    "ffn_gate_inp": "mlp.router",
    "attn_sinks.weight": "self_attn.sinks",
}
_DEEPSEEK_NAMES = EXPERT_NAMES | {
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    "indexer.attn_q_b": "self_attn.indexer.wq_b",
    "indexer.attn_k": "self_attn.indexer.wk",
    "indexer.k_norm": "self_attn.indexer.k_norm",
    "indexer.proj": "self_attn.indexer.weights_proj",
}

MIXTURES = {
    "deepseek2": Conversion(
        "deepseek_v3", "DeepseekV3ForCausalLM", _deepseek2, _DEEPSEEK_NAMES, permuted=False
    ),
    "deepseek32": Conversion(
        "deepseek_v32", "DeepseekV32ForCausalLM", _deepseek32, _DEEPSEEK_NAMES, permuted=False
    ),
    "glm4moe": Conversion("glm4_moe", "Glm4MoeForCausalLM", _glm, EXPERT_NAMES, permuted=False),
    "gpt-oss": Conversion("gpt_oss", "GptOssForCausalLM", _gpt_oss, _GPT_OSS_NAMES, permuted=False),
    "minimax-m2": Conversion(
        "minimax_m2", "MiniMaxM2ForCausalLM", _minimax, MIXTRAL_NAMES, permuted=False
    ),
    "qwen2moe": Conversion("qwen2_moe", "Qwen2MoeForCausalLM", _qwen2, QWEN_NAMES, permuted=False),
    "qwen3moe": Conversion("qwen3_moe", "Qwen3MoeForCausalLM", _qwen3, QWEN_NAMES, permuted=False),
}
