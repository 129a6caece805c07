"""Finding the architecture that a config names."""

from collections.abc import Mapping

from ..domain.errors import HexinferError
from ..domain.json_fields import Fields
from .architecture import Architecture, ArchitectureReader
from .llama import Llama
from .llama_config import LLAMA, MISTRAL, QWEN2, QWEN3

_FAMILY = {
    "llama": ("LlamaForCausalLM", LLAMA),
    "mistral": ("MistralForCausalLM", MISTRAL),
    "qwen2": ("Qwen2ForCausalLM", QWEN2),
    "qwen3": ("Qwen3ForCausalLM", QWEN3),
}


def read_architecture(config: Fields, extra: Mapping[str, ArchitectureReader]) -> Architecture:
    """`extra` is keyed by the class names in `architectures`, and wins over what is built in."""
    names = config.texts("architectures")
    for name in names:
        if name in extra:
            return extra[name](config)
    model_type = config.text("model_type", "unnamed")
    for known_type, (name, variant) in _FAMILY.items():
        if name in names or (not names and known_type == model_type):
            return Llama(config, variant)
    known = ", ".join([*(name for name, _ in _FAMILY.values()), *extra])
    raise HexinferError(
        f"The architecture {', '.join(names) or model_type} is not supported. These are: {known}."
    )
