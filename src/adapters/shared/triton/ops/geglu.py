"""The gated linear op with GELU."""

from ..target import Target
from .gated_linear import TritonGatedLinear


def create(target: Target) -> TritonGatedLinear:
    return TritonGatedLinear(target, gelu=True)
