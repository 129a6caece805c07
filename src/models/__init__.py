"""What it takes to write a family: one `forward`, over a builder and some shared layers."""

from .architecture import Architecture, ArchitectureReader
from .config import Config
from .families.llama import Llama
from .family import Family, family, multimodal
from .graph.builder import Scope, Value, gelu_tanh, silu, softcap
from .layers.attention import attention, layer_types, qkv, window_of
from .layers.experts import read_experts
from .layers.mlp import activation, gated_mlp
from .loading.stored_experts import ExpertNames
from .rope.settings import read_rope, read_ropes
from .rope.tables import Rope
from .variant import LlamaVariant

__all__ = [
    "Architecture",
    "ArchitectureReader",
    "Config",
    "ExpertNames",
    "Family",
    "Llama",
    "LlamaVariant",
    "Rope",
    "Scope",
    "Value",
    "activation",
    "attention",
    "family",
    "gated_mlp",
    "gelu_tanh",
    "layer_types",
    "multimodal",
    "qkv",
    "read_experts",
    "read_rope",
    "read_ropes",
    "silu",
    "softcap",
    "window_of",
]
