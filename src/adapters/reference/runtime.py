"""The reference ops on a device, alone or filling in for what an adapter leaves out."""

import attrs

from ...domain.cache.turboquant import TURBOQUANT_BACKEND
from ...domain.platform.declaration import REFERENCE_BACKEND, REFERENCE_MLA, REFERENCE_SPARSE_MLA
from ...ports import Device, Kernels, Runtime
from ...ports.ops.turboquant import TurboQuant
from ..shared.torch_device import TorchDevice
from .attention import ReferenceAttention
from .latent import ReferenceLatent
from .ops.experts import ReferenceExperts
from .ops.int8_sums import ReferenceInt8Sums
from .ops.linear import ReferenceEmbed, ReferenceGatedLinear, ReferenceLinear
from .ops.sample import ReferenceSample
from .turboquant import ReferencePackedAttention


def complete(kernels: Kernels) -> Runtime:
    device = kernels.device or TorchDevice()
    linear = kernels.linear or ReferenceLinear(device.torch_device)
    gated_linear = kernels.gated_linear or ReferenceGatedLinear(device.torch_device)
    latent = {each.name: ReferenceLatent() for each in (REFERENCE_MLA, REFERENCE_SPARSE_MLA)}
    return Runtime(
        device=device,
        embed=kernels.embed or ReferenceEmbed(),
        linear=linear,
        gated_linear=gated_linear,
        experts=kernels.experts or ReferenceExperts(device, linear, gated_linear),
        int8_sums=kernels.int8_sums or ReferenceInt8Sums(device.torch_device),
        latent_attention={**latent, **kernels.latent_attention},
        sample=kernels.sample or ReferenceSample(),
        attention={
            REFERENCE_BACKEND.name: ReferenceAttention(),
            TURBOQUANT_BACKEND.name: TurboQuant(ReferenceAttention(), ReferencePackedAttention()),
            **kernels.attention,
        },
    )


def reference_kernels(device: Device) -> Kernels:
    return Kernels(**attrs.asdict(complete(Kernels(device=device)), recurse=False))
