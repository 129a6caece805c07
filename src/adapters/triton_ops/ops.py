"""Every op, on one device."""

from ...domain.platform import DeviceFacts
from ...ports import Device, Kernels
from .attention import TritonAttention
from .declaration import TRITON_ATTENTION
from .linear import TritonEmbed, TritonGatedLinear, TritonLinear
from .sample import TritonSample
from .target import Target
from .tuning import Tuning


def triton_kernels(device: Device, facts: DeviceFacts, tuning: Tuning) -> Kernels:
    """Their commands share scratch memory, so run them from one thread at a time."""
    target = Target(device, facts, tuning)
    return Kernels(
        device=device,
        embed=TritonEmbed(target),
        linear=TritonLinear(target),
        gated_linear=TritonGatedLinear(target),
        sample=TritonSample(target),
        attention={TRITON_ATTENTION.name: TritonAttention(target)},
    )
