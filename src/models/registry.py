"""Finding the architecture that a config names."""

from collections.abc import Mapping
from functools import partial

from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from .architecture import Architecture, ArchitectureReader
from .deepseek_config import DEEPSEEK_V2, DEEPSEEK_V3, DEEPSEEK_V32, YOUTU
from .families.deepseek import Deepseek
from .families.llama import Llama
from .llama_config import LLAMA, MISTRAL, QWEN2, QWEN3

_BUILT_IN: dict[str, tuple[str, ArchitectureReader]] = {
    "llama": ("LlamaForCausalLM", partial(Llama, variant=LLAMA)),
    "mistral": ("MistralForCausalLM", partial(Llama, variant=MISTRAL)),
    "qwen2": ("Qwen2ForCausalLM", partial(Llama, variant=QWEN2)),
    "qwen3": ("Qwen3ForCausalLM", partial(Llama, variant=QWEN3)),
    "deepseek_v2": ("DeepseekV2ForCausalLM", partial(Deepseek, variant=DEEPSEEK_V2)),
    "deepseek_v3": ("DeepseekV3ForCausalLM", partial(Deepseek, variant=DEEPSEEK_V3)),
    "deepseek_v32": ("DeepseekV32ForCausalLM", partial(Deepseek, variant=DEEPSEEK_V32)),
    "youtu": ("YoutuForCausalLM", partial(Deepseek, variant=YOUTU)),
}


def read_architecture(config: Fields, extra: Mapping[str, ArchitectureReader]) -> Architecture:
    """`extra` is keyed by the class names in `architectures`, and wins over what is built in."""
    names = config.texts("architectures")
    for name in names:
        if name in extra:
            return extra[name](config)
    model_type = config.text("model_type", "unnamed")
    for known_type, (name, read) in _BUILT_IN.items():
        if name in names or (not names and known_type == model_type):
            return read(config)
    known = ", ".join([*(name for name, _ in _BUILT_IN.values()), *extra])
    raise HexinferError(
        f"The architecture {', '.join(names) or model_type} is not supported. These are: {known}."
    )
