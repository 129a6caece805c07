"""The nearest thing that runs, for an architecture or a format that does not."""

import difflib
import re
from collections.abc import Collection, Mapping

from ..json_fields import Fields

_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "expert_count")
# By the words in its name, the families that are built most like a model.
_KINDS = (
    ("bert|electra|mpnet", "encoder", ("bert",)),
    ("mamba|rwkv|amba|recurrent", "recurrent model", ("granitemoehybrid", "granitehybrid")),
)
_PLAIN = "llama"


def nearest_family(name: str, config: Fields, supported: Collection[str]) -> str:
    """A sentence. The names are `model_type`s, or else GGUF's architectures."""
    inner = config.raw("text_config")
    if isinstance(inner, Mapping) and (text := str(inner.get("model_type"))) in supported:
        return f"The nearest that runs is its language model, {text}: use a text-only checkpoint."
    # Many unrelated makers have called a model GPT.
    kin = [each for each in supported if _stem(each) == _stem(name) != "gpt"]
    for found in difflib.get_close_matches(name[:100], kin, n=1, cutoff=0):
        return f"The nearest that runs is {found}, of the same line."
    kinds = [(kind, names) for words, kind, names in _KINDS if re.search(words, name)]
    if config.raw("kv_lora_rank"):
        kinds.append(("model with latent attention", ("deepseek_v3", "deepseek2")))
    if any(map(config.raw, _EXPERT_KEYS)) or "moe" in name:
        kinds.append(("mixture of experts", ("qwen3_moe", "qwen3moe")))
    for kind, names in kinds:
        for found in filter(supported.__contains__, names):
            return f"The nearest that runs is {found}, another {kind}."
    return f"The nearest that runs is {_PLAIN}, as in HuggingFaceTB/SmolLM2-135M-Instruct."


def nearest_format(config: Fields) -> str:
    """A sentence, from a `quantization_config` that no reader takes."""
    inner = config.raw("quant_config")
    weights = inner.get("weight_quant_params") if isinstance(inner, Mapping) else None
    stated = {**config, **(weights if isinstance(weights, Mapping) else {})}
    words = " ".join(str(stated.get(key)) for key in ("quant_method", "quant_algo")).lower()
    if "fp8" in words:
        copies, method = "fp8 or compressed-tensors", "fp8"
    elif stated.get("load_in_8bit") or 8 in (stated.get("bits"), stated.get("nbits")):
        copies, method = "compressed-tensors W8A8 or GGUF Q8_0", "w8a8"
    else:
        copies, method = "AWQ, GPTQ or GGUF Q4_K_M", "w4a8"
    return (
        f"The nearest that runs is the model's {copies} copy, or the float model with "
        f"--quantization {method}."
    )


def _stem(name: str) -> str:
    """`qwen` of `qwen2_vl`, and `phi` of `phimoe`."""
    return re.split(r"[^a-z]|moe", name.lower())[0]
