"""What it takes to write a family: one `forward`, over a builder and some shared layers."""

from ..domain.model.recurrent import ScanSpec
from .architecture import Architecture, ArchitectureReader
from .config import Config
from .families.llama import Llama
from .family import Family, family, multimodal
from .graph.builder import Scope, Value, gelu_tanh, silu, softcap
from .graph.recurrent import (
    causal_conv,
    delta_rule,
    gated_conv,
    gated_norm,
    mamba_scan,
    sigmoid_gated,
)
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
    "ScanSpec",
    "Scope",
    "Value",
    "activation",
    "attention",
    "causal_conv",
    "delta_rule",
    "family",
    "gated_conv",
    "gated_mlp",
    "gated_norm",
    "gelu_tanh",
    "layer_types",
    "mamba_scan",
    "multimodal",
    "qkv",
    "read_experts",
    "read_rope",
    "read_ropes",
    "sigmoid_gated",
    "silu",
    "softcap",
    "window_of",
]
