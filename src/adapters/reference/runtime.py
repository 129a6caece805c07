"""The reference ops on a device, alone or filling in for what an adapter leaves out."""

import attrs

from ...domain.cache.turboquant import TURBOQUANT_BACKEND
from ...domain.platform.declaration import REFERENCE_BACKEND, REFERENCE_MLA, REFERENCE_SPARSE_MLA
from ...ports import Device, Kernels, Runtime
from ...ports.ops.turboquant import TurboQuant
from ..shared.op_table import create_ops
from ..shared.torch_device import TorchDevice
from . import ops
from .attention import ReferenceAttention
from .latent import ReferenceLatent
from .turboquant import ReferencePackedAttention


def complete(kernels: Kernels) -> Runtime:
    latent = {each.name: ReferenceLatent() for each in (REFERENCE_MLA, REFERENCE_SPARSE_MLA)}
    table = kernels.table
    runtime = Runtime(
        device=kernels.device or TorchDevice(),
        attention={
            REFERENCE_BACKEND.name: ReferenceAttention(),
            TURBOQUANT_BACKEND.name: TurboQuant(ReferenceAttention(), ReferencePackedAttention()),
            **kernels.attention,
        },
        latent_attention={**latent, **kernels.latent_attention},
        ops=table,
    )
    # They are handed the runtime that they become part of, so one may be built on the others.
    table |= create_ops(ops, runtime, but=table)
    return runtime


def reference_kernels(device: Device) -> Kernels:
    return Kernels(**attrs.asdict(complete(Kernels(device=device)), recurse=False))
