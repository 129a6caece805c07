"""The gated linear op with GELU."""

from .._kernels import Activation
from ..commands import Context
from .gated_linear import NativeGatedLinear


def create(context: Context) -> NativeGatedLinear:
    return NativeGatedLinear(context, Activation.GELU_TANH)
