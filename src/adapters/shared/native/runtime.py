"""Every op and backend, on one executor."""

from ....domain.cache.turboquant import TURBOQUANT_BACKEND
from ....ports import (
    Kernels,
    KernelSettings,
)
from ....ports.ops.turboquant import TurboQuant
from ..op_table import create_ops
from . import _kernels, ops
from .adapter import CPU_MLA, CPU_SPARSE_MLA
from .attention import NativeAttention, NativePackedAttention
from .commands import Context, NativeDevice
from .latent import NativeLatent
from .onednn import open_session
from .packing import Packer


def native_kernels(isa: str, settings: KernelSettings, backend: str) -> Kernels:
    executor = _kernels.Executor(isa, settings.threads)
    library = open_session(settings.threads) if settings.linear_backend == "onednn" else None
    context = Context(executor, Packer(executor, library))
    dense = NativeAttention(context)
    return Kernels(
        device=NativeDevice(),
        ops=create_ops(ops, context),
        latent_attention={each.name: NativeLatent(context) for each in (CPU_MLA, CPU_SPARSE_MLA)},
        attention={
            backend: dense,
            TURBOQUANT_BACKEND.name: TurboQuant(dense, NativePackedAttention(context)),
        },
    )
