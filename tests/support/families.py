"""Settings that make each built-in family's own features show in a tiny model."""

from hexinfer.testing import FamilyContract
from support.models import LATENT_SHAPES

ALTERNATING = {"layer_types": ["sliding_attention", "full_attention"]}
QWEN = {"use_sliding_window": True, "max_window_layers": 1}
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
GEMMA_3 = ALTERNATING | {
    "head_dim": 24,
    "query_pre_attn_scalar": 11,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
    },
}
# As the small models are: with per-layer embeddings, and layers that share KV.
GEMMA_4 = {
    "num_hidden_layers": 4,
    "layer_types": 2 * ALTERNATING["layer_types"],
    "global_head_dim": 32,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 320,
    "hidden_size_per_layer_input": 8,
    "final_logit_softcapping": 6.0,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 5000.0,
        },
    },
}
# As the large ones are: with K as V in fewer global heads, and with experts.
GEMMA_4_LARGE = (
    GEMMA_4
    | ALTERNATING
    | {
        "num_hidden_layers": 2,
        "num_kv_shared_layers": 0,
        "hidden_size_per_layer_input": 0,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 3,
        "moe_intermediate_size": 32,
    }
)
MINISTRAL_3 = {
    "rope_parameters": YARN
    | {"rope_theta": 500.0, "llama_4_scaling_beta": 0.6, "original_max_position_embeddings": 12}
}
VISION = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 8,
    "patch_size": 4,
}
ROUTED = {"moe_intermediate_size": 32, "num_experts_per_tok": 3}
QWEN_MOE = ROUTED | {"use_sliding_window": True, "num_experts": 6}
DELTA = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
DELTA_MOE = DELTA | ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 48}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}
LFM2 = {"layer_types": ["conv", "full_attention"], "conv_bias": True}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 24, "ssm_state_size": 16, "n_groups": 2}
MIXTURES = {
    "qwen3_5_moe_text": DELTA_MOE,
    "qwen3_5_moe": {
        "text_config": {"model_type": "qwen3_5_moe_text", **DELTA_MOE},
        "vision_config": QWEN_VISION,
    },
    "qwen3_next": DELTA_MOE | {"mlp_only_layers": [0]},
    "nemotron_h": MAMBA
    | ROUTED
    | {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "moe_shared_expert_intermediate_size": 48,
        "n_group": 2,
        "routed_scaling_factor": 1.5,
        "time_step_limit": [0.3, 1.2],
        "use_bias": True,
    },
    "lfm2_moe": LFM2
    | ROUTED
    | {"num_experts": 6, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "mixtral": {"num_local_experts": 5},
    "qwen2_moe": QWEN_MOE | {"shared_expert_intermediate_size": 48},
    "qwen3_moe": QWEN_MOE | {"head_dim": 32, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "glm4_moe": ROUTED
    | {
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    "minimax_m2": {"num_local_experts": 6, "num_experts_per_tok": 3, "rotary_dim": 8},
    "gemma4": {"text_config": {"model_type": "gemma4_text", **GEMMA_4_LARGE}},
    "gpt_oss": {
        "num_local_experts": 6,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "swiglu_alpha": 1.3,
        "rope_parameters": YARN | {"rope_theta": 500.0, "truncate": False},
    },
}

SETTINGS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {},
    "ministral": ALTERNATING,
    "ministral3": MINISTRAL_3,
    "mistral3": {
        "text_config": {"model_type": "ministral3", **MINISTRAL_3},
        "vision_config": VISION,
    },
    "idefics3": {"text_config": {"model_type": "llama"}, "vision_config": VISION},
    "smolvlm": {"text_config": {"model_type": "llama"}, "vision_config": VISION},
    "qwen2": QWEN,
    "qwen3": QWEN | {"head_dim": 32},
    "qwen3_5_text": DELTA | {"attention_bias": True},
    "qwen3_5": {
        "text_config": {"model_type": "qwen3_5_text", **DELTA},
        "vision_config": QWEN_VISION,
    },
    "lfm2": LFM2 | {"block_multiple_of": 24},
    "gemma2": {
        "query_pre_attn_scalar": 11,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3_text": GEMMA_3 | {"attention_bias": True, "final_logit_softcapping": 6.0},
    "gemma3": {
        "text_config": {"model_type": "gemma3_text", **GEMMA_3},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    # Its scores are not scaled down, so in a deeper or wider random model any int8 drifts far.
    "gemma4_text": GEMMA_4
    | {
        "num_hidden_layers": 3,
        "layer_types": [*ALTERNATING["layer_types"], "full_attention"],
        "num_kv_shared_layers": 1,
        "head_dim": 8,
        "global_head_dim": 16,
    },
    "phi3": {
        "original_max_position_embeddings": 24,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 500.0,
            "partial_rotary_factor": 0.75,
            "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
            "long_factor": [1.5, 2.0, 3.0, 5.0, 8.0, 13.0],
        },
    },
    "granite": {
        "attention_bias": True,
        "mlp_bias": True,
        "embedding_multiplier": 12.0,
        "attention_multiplier": 0.4,
        "residual_multiplier": 0.22,
        "logits_scaling": 0.7,
    },
    "smollm3": {"no_rope_layer_interval": 2, "use_sliding_window": True, "attention_bias": True},
    "olmo3": ALTERNATING
    | {
        "attention_bias": True,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 500.0},
            "full_attention": YARN | {"rope_theta": 500.0},
        },
    },
    **MIXTURES,
    **LATENT_SHAPES,
}
DENSE = [name for name in SETTINGS if name not in LATENT_SHAPES | MIXTURES]


def contract(model_type):
    given = {"model_type": model_type, "settings": SETTINGS[model_type]}
    return type(f"Test_{model_type}", (FamilyContract,), given)
