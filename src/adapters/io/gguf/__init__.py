"""Models as llama.cpp stores them: one GGUF file, or its parts."""

from .architectures import CONVERSIONS
from .conversion import Conversion
from .location import names_gguf
from .source import GGUFModel

__all__ = ["CONVERSIONS", "Conversion", "GGUFModel", "names_gguf"]
