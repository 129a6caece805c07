"""The gated linear op with GELU, in torch."""

from functools import partial

import torch

from ....ports import Runtime
from .gated_linear import ReferenceGatedLinear


def create(runtime: Runtime) -> ReferenceGatedLinear:
    return ReferenceGatedLinear(
        runtime.device.torch_device, partial(torch.nn.functional.gelu, approximate="tanh")
    )
