"""Which of transformers' tokenizer classes a model gets. The class it declares may be overruled."""

from ....domain.checks import brief
from ....domain.errors import HexinferError
from ....domain.json_fields import Fields
from .pipelines import AS_STORED, PIPELINES

_ALSO_AS_STORED = ("PreTrainedTokenizer", "PythonBackend", "BloomTokenizer")
_MODEL_TYPES = {
    AS_STORED: """beam ernie4_5 ernie4_5_moe flex_olmo glm glm4 glm4_moe glm4_moe_lite gpt_bigcode
        granite granitemoe granitemoehybrid granitemoeshared hyperclovax internlm3 iquestcoder
        jamba kimi_linear mimo_v2_flash minicpm3 minimax_m2 ministral ministral3 mistral mistral3
        mixtral nemotron olmo2 olmo3 olmo_hybrid persimmon phi3 phimoe smolvlm stablelm""",
    "BertTokenizer": "bert",
    "GemmaTokenizer": "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text recurrent_gemma",
    "GPT2Tokenizer": "codegen dbrx gpt2 gpt_neo gptj jais2 opt phi starcoder2",
    "GPTNeoXTokenizer": "falcon_mamba gpt_neox mamba mamba2 mpt olmo olmoe",
    "Qwen2Tokenizer": "qwen2 qwen2_moe qwen3 qwen3_moe qwen3_next",
    "Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text qwen3_5_text",
    "XLMRobertaTokenizer": "xlm-roberta",
}
CLASS_OF_MODEL_TYPE = {
    model_type: name for name, types in _MODEL_TYPES.items() for model_type in types.split()
}
# Their checkpoints often declare the wrong class, as DeepSeek's distilled Qwens do.
_DISTRUSTED = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")


def tokenizer_class(model: Fields, config: Fields, *, byte_level: bool) -> str:
    """A key of `PIPELINES`, from `config.json` and `tokenizer_config.json`."""
    model_type = model.text("model_type", "")
    usual = CLASS_OF_MODEL_TYPE.get(model_type)
    declaring = config if config.raw("tokenizer_class") else model
    declared = declaring.text("tokenizer_class", "").removesuffix("Fast")
    code = config.raw("auto_map")
    if isinstance(code, dict):
        code = code.get("AutoTokenizer")

    # Beside code of the checkpoint's own, which never runs here, transformers overrules nothing.
    if code is None:
        if usual and (usual == AS_STORED or model_type in _DISTRUSTED):
            return usual
        if declared == "LlamaTokenizer" and byte_level:
            return AS_STORED
    if not declared:
        return usual or AS_STORED
    if declared in PIPELINES:
        return declared
    is_own_code = code is not None and f".{declared}" in str(code)
    if declared in _ALSO_AS_STORED or (usual and is_own_code):
        return AS_STORED
    why = "is code that auto_map takes from the checkpoint" if is_own_code else "is not supported"
    raise HexinferError(
        f"{declaring.source}: tokenizer_class {brief(declared)} {why}. If tokenizer.json alone "
        f"gives the model's tokens, set it to {AS_STORED} in a copy of the model's folder."
    )
