"""The facts of the Intel GPU that torch sees, and of some well-known ones."""

from ...domain.errors import UnavailableError
from ...domain.platform.declaration import DeviceFacts, Profile
from ...domain.units import GIB
from ..shared.accelerator import with_free_memory
from ..shared.triton.declaration import require_triton
from .declaration import FLASH_ATTENTION
from .extension import extension_lacks

PROFILES = tuple(
    Profile(
        name=key,
        adapter="xpu",
        device=DeviceFacts(name=name, total_memory=gibibytes * GIB, memory_bandwidth=rate * 10**9),
    )
    for key, name, gibibytes, rate in (
        ("arc-b580", "Intel Arc B580", 12, 456),
        # Each of its two stacks shows as a device.
        ("max-1550", "Intel Data Center GPU Max 1550 (one stack)", 64, 1638),
    )
)


def probe_gpu() -> DeviceFacts:
    import torch

    if not torch.xpu.is_available():
        raise UnavailableError(f"torch {torch.__version__} sees no Intel GPU")
    require_triton()
    device, lacks = torch.xpu.get_device_properties(torch.xpu.current_device()), extension_lacks()
    facts = DeviceFacts(
        name=device.name,
        total_memory=device.total_memory,
        missing_backends={FLASH_ATTENTION.name: lacks} if lacks else {},
    )
    torch.xpu.empty_cache()  # what a closed engine left with torch is free too
    return with_free_memory(facts, lambda: torch.xpu.mem_get_info()[0])
