"""The reference ops on a device, alone or filling in for what an adapter leaves out."""

import attrs

from ...domain.platform import REFERENCE_BACKEND
from ...ports import Device, Kernels, Runtime
from ..torch_device import TorchDevice
from .attention import ReferenceAttention
from .linear import ReferenceEmbed, ReferenceGatedLinear, ReferenceLinear
from .sample import ReferenceSample


def complete(kernels: Kernels) -> Runtime:
    device = kernels.device or TorchDevice()
    return Runtime(
        device=device,
        embed=kernels.embed or ReferenceEmbed(),
        linear=kernels.linear or ReferenceLinear(device.torch_device),
        gated_linear=kernels.gated_linear or ReferenceGatedLinear(device.torch_device),
        sample=kernels.sample or ReferenceSample(),
        attention={REFERENCE_BACKEND.name: ReferenceAttention(), **kernels.attention},
    )


def reference_kernels(device: Device) -> Kernels:
    return Kernels(**attrs.asdict(complete(Kernels(device=device)), recurse=False))
