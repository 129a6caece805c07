"""The conversion of each built-in family, by a file's `general.architecture`."""

from .conversion import EXPERT_NAMES, Config, Conversion
from .settings import Settings


def _llama(file: Settings) -> Config:
    if file.count("rope.dimension_count", file.head_size) != file.head_size:
        raise file.refusal("rope.dimension_count", f"must be the head's size, {file.head_size}")
    return {}


def _mistral3(file: Settings) -> Config:
    """Mistral Small 3 has this architecture too, without Ministral 3's growing queries."""
    if not file.has("attention.temperature_scale"):
        return _named("mistral", "MistralForCausalLM")
    rope = file.renamed(
        llama_4_scaling_beta="attention.temperature_scale",
        mscale_all_dim="rope.scaling.yarn_log_multiplier",
    )
    return {"rope_parameters": file.rope() | rope | {"mscale": 1}}


def _granite(file: Settings) -> Config:
    return {"attention_multiplier": file.head_size**-0.5} | file.renamed(
        attention_multiplier="attention.scale",
        embedding_multiplier="embedding_scale",
        residual_multiplier="residual_scale",
        logits_scaling="logit_scale",
    )


def _smollm3(file: Settings) -> Config:
    rotates = file.raw("attention.rope_pattern")
    return {"no_rope_layers": [*map(int, map(bool, rotates))]} if isinstance(rotates, list) else {}


def _phi3(file: Settings) -> Config:
    trained = file.count("rope.scaling.original_context_length", file.count("context_length"))
    return {
        "partial_rotary_factor": file.size("rope.dimension_count", file.head_size) / file.head_size,
        "original_max_position_embeddings": trained,
    }


def _windowed(file: Settings, period: int, window_theta: float, theta: float = 1e4) -> Config:
    """The windowed layers have a plain rope of their own."""
    ropes = {
        "full_attention": file.rope() | {"rope_theta": file.number("rope.freq_base", theta)},
        "sliding_attention": {"rope_theta": file.number("rope.freq_base_swa", window_theta)},
    }
    return {"layer_types": file.layer_types(period), "rope_parameters": ropes}


def _olmo(file: Settings) -> Config:
    """OLMo 2 is OLMo 3 with no windows."""
    return _windowed(file, 4, file.number("rope.freq_base", 1e4))


def _gemma(file: Settings, depth_of_27b: int) -> Config:
    """No file has the queries' scale. Only in the 27B models is it not the head's size."""
    large = file.depth == depth_of_27b
    return {
        "query_pre_attn_scalar": (
            file.size("embedding_length") // file.heads if large else file.head_size
        ),
        **file.renamed(
            attn_logit_softcapping="attn_logit_softcapping",
            final_logit_softcapping="final_logit_softcapping",
        ),
    }


def _gemma2(file: Settings) -> Config:
    return _gemma(file, 46) | {"sliding_window": file.window or 4096}


def _gemma3(file: Settings) -> Config:
    return _gemma(file, 62) | _windowed(file, 6, 1e4, 1e6)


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
        "first_k_dense_replace": file.count("leading_dense_block_count", 0, low=0),
        "num_nextn_predict_layers": 0,
    }


def _deepseek_experts(file: Settings) -> Config:
    count = file.size("expert_count")
    # Older files leave the groups out. These are V2's and V3's.
    groups, chosen = {160: (8, 3), 256: (8, 4)}.get(count, (1, 1))
    return {
        "n_routed_experts": count,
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
        return _deepseek(file) | _named("youtu", "YoutuForCausalLM")
    config = _deepseek(file) | _deepseek_experts(file)
    biased = any(name.endswith("exp_probs_b.bias") for name in file.tensors)
    gate = file.count("expert_gating_func", 0, low=0) or (_SIGMOID if biased else _SOFTMAX)
    if gate not in (_SOFTMAX, _SIGMOID):
        raise file.refusal("expert_gating_func", "must be 1 for softmax or 2 for sigmoid")
    return config | (_named("deepseek_v2", "DeepseekV2ForCausalLM") if gate == _SOFTMAX else {})


def _deepseek32(file: Settings) -> Config:
    return {
        **_deepseek(file),
        **_deepseek_experts(file),
        "index_n_heads": file.size("attention.indexer.head_count"),
        "index_head_dim": file.size("attention.indexer.key_length"),
        "index_topk": file.count("attention.indexer.top_k"),
    }


def _named(model_type: str, class_name: str) -> Config:
    return {"model_type": model_type, "architectures": [class_name]}


_SOFTMAX, _SIGMOID = 1, 2
_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_PHI_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}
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

CONVERSIONS = {
    "deepseek2": Conversion(
        "deepseek_v3", "DeepseekV3ForCausalLM", _deepseek2, _DEEPSEEK_NAMES, permuted=False
    ),
    "deepseek32": Conversion(
        "deepseek_v32", "DeepseekV32ForCausalLM", _deepseek32, _DEEPSEEK_NAMES, permuted=False
    ),
    "gemma2": Conversion(
        "gemma2", "Gemma2ForCausalLM", _gemma2, _GEMMA_NAMES, permuted=False, norm_shift=1
    ),
    "gemma3": Conversion(
        "gemma3_text", "Gemma3ForCausalLM", _gemma3, _GEMMA_NAMES, permuted=False, norm_shift=1
    ),
    "granite": Conversion("granite", "GraniteForCausalLM", _granite, permuted=True),
    "llama": Conversion("llama", "LlamaForCausalLM", _llama, permuted=True),
    "mistral3": Conversion("ministral3", "Ministral3ForCausalLM", _mistral3, permuted=True),
    "olmo2": Conversion("olmo3", "Olmo3ForCausalLM", _olmo, permuted=False),
    "phi3": Conversion("phi3", "Phi3ForCausalLM", _phi3, _PHI_NAMES, permuted=False),
    "qwen2": Conversion("qwen2", "Qwen2ForCausalLM", permuted=False),
    "qwen3": Conversion("qwen3", "Qwen3ForCausalLM", permuted=False),
    "smollm3": Conversion("smollm3", "SmolLM3ForCausalLM", _smollm3, permuted=True),
}
