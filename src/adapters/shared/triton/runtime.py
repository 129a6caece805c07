"""Every op, on one device."""

from ....domain.cache.turboquant import TURBOQUANT_BACKEND
from ....domain.platform.declaration import DeviceFacts
from ....ports import Device, Kernels
from ....ports.ops.turboquant import TurboQuant
from ..op_table import create_ops
from . import ops
from .attention import OwnPrefill, TritonAttention
from .declaration import MLA_SPARSE, TRITON_ATTENTION, TRITON_MLA
from .mla.attention import OwnLatentPrefill, TritonLatent
from .mla.indexer import TritonSparseLatent
from .target import Target
from .tuning import Tuning
from .turboquant import TritonPackedAttention


def triton_kernels(
    device: Device,
    facts: DeviceFacts,
    tuning: Tuning,
    own_prefill: OwnPrefill | None = None,
    own_latent_prefill: OwnLatentPrefill | None = None,
) -> Kernels:
    """Their commands share scratch memory, so run them from one thread at a time."""
    target = Target(device, facts, tuning)
    attention = TritonAttention(target, own_prefill)
    return Kernels(
        device=device,
        ops=create_ops(ops, target),
        latent_attention={
            TRITON_MLA.name: TritonLatent(target, TRITON_MLA, own_latent_prefill),
            MLA_SPARSE.name: TritonSparseLatent(target, MLA_SPARSE),
        },
        attention={
            TRITON_ATTENTION.name: attention,
            TURBOQUANT_BACKEND.name: TurboQuant(attention, TritonPackedAttention(target)),
        },
    )
