"""Architectures, each written once against the ports, and what it takes to add one."""

from .architecture import Architecture, ArchitectureReader, Binding, Model, ModelCommands
from .families.llama import Llama
from .llama_config import LlamaVariant
from .loading.weights import WeightLoader

__all__ = [
    "Architecture",
    "ArchitectureReader",
    "Binding",
    "Llama",
    "LlamaVariant",
    "Model",
    "ModelCommands",
    "WeightLoader",
]
