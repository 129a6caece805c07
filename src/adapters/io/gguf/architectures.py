"""The conversion of each built-in family, by a file's `general.architecture`."""

from .conversion import Config, Conversion, named
from .gemma4 import GEMMA_4
from .hybrids import HYBRIDS
from .mixtures import MIXTRAL_NAMES, MIXTURES, mixtral
from .pooling import POOLING
from .settings import Settings


def _llama(file: Settings) -> Config:
    if file.count("rope.dimension_count", file.head_size) != file.head_size:
        raise file.refusal("rope.dimension_count", f"must be the head's size, {file.head_size}")
    return mixtral(file) if file.raw("expert_count") else {}


def _mistral3(file: Settings) -> Config:
    """Mistral Small 3 has this architecture too, without Ministral 3's growing queries."""
    if not file.has("attention.temperature_scale"):
        return named("mistral", "MistralForCausalLM")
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


_GEMMA_NAMES = {"ffn_norm": "pre_feedforward_layernorm"}
_PHI_NAMES = {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

CONVERSIONS = {
    **HYBRIDS,
    **MIXTURES,
    **POOLING,
    "gemma2": Conversion(
        "gemma2", "Gemma2ForCausalLM", _gemma2, _GEMMA_NAMES, permuted=False, norm_shift=1
    ),
    "gemma3": Conversion(
        "gemma3_text", "Gemma3ForCausalLM", _gemma3, _GEMMA_NAMES, permuted=False, norm_shift=1
    ),
    "gemma4": GEMMA_4,
    "granite": Conversion("granite", "GraniteForCausalLM", _granite, permuted=True),
    "llama": Conversion("llama", "LlamaForCausalLM", _llama, MIXTRAL_NAMES, permuted=True),
    "mistral3": Conversion("ministral3", "Ministral3ForCausalLM", _mistral3, permuted=True),
    "olmo2": Conversion("olmo3", "Olmo3ForCausalLM", _olmo, permuted=False),
    "phi3": Conversion("phi3", "Phi3ForCausalLM", _phi3, _PHI_NAMES, permuted=False),
    "qwen2": Conversion("qwen2", "Qwen2ForCausalLM", permuted=False),
    "smollm3": Conversion("smollm3", "SmolLM3ForCausalLM", _smollm3, permuted=True),
}
