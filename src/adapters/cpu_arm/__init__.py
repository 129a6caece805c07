"""64-bit Arm: NEON, with the dot-product and i8mm instructions where the processor has them."""

from ...domain.platform.declaration import DeviceFacts, Profile
from ...domain.units import GIB
from ...ports import Adapter, hookimpl
from ..shared.native import NativeAdapter, native_platform

_PI_5 = Profile(
    name="raspberry-pi-5",
    adapter="cpu_arm",
    device=DeviceFacts(
        name="Raspberry Pi 5 (8 GB)",
        total_memory=8 * GIB,
        memory_bandwidth=17_000_000_000,
        cores=4,
    ),
)
_GRAVITON_3 = Profile(
    name="graviton3",
    adapter="cpu_arm",
    device=DeviceFacts(
        name="AWS Graviton3 (c7g.16xlarge)",
        total_memory=128 * GIB,
        memory_bandwidth=307_000_000_000,
        cores=64,
    ),
)


@hookimpl
def hexinfer_adapter() -> Adapter:
    declared = native_platform("cpu_arm", 10, onednn=False, profiles=(_PI_5, _GRAVITON_3))
    return NativeAdapter(declared, machines=("aarch64", "arm64"))
