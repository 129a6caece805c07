"""64-bit RISC-V."""

from ...domain.platform import DeviceFacts, Profile
from ...domain.units import GIB
from ...ports import Adapter, hookimpl
from ..native import NativeAdapter, native_platform

_K1 = Profile(
    name="spacemit-k1",
    adapter="cpu_riscv",
    device=DeviceFacts(name="SpacemiT K1 (8 GB board)", total_memory=8 * GIB, cores=8),
)


@hookimpl
def hexinfer_adapter() -> Adapter:
    declared = native_platform("cpu_riscv", 10, onednn=False, profiles=(_K1,))
    return NativeAdapter(declared, machines=("riscv64",))
