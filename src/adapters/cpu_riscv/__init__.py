"""64-bit RISC-V: RVV 1.0 at the board's own vector length, and oneDNN."""

import logging

from ...domain.platform.declaration import DeviceFacts, Profile
from ...domain.units import GIB
from ...ports import Adapter, hookimpl
from ..shared.native import NativeAdapter, native_platform, usable_isas

_log = logging.getLogger("hexinfer")

_K1 = Profile(
    name="spacemit-k1",
    adapter="cpu_riscv",
    device=DeviceFacts(
        name="SpacemiT K1 (8 GB board)",
        total_memory=8 * GIB,
        memory_bandwidth=10_600_000_000,
        cores=8,
    ),
)


class _RiscvAdapter(NativeAdapter):
    def probe(self) -> DeviceFacts:
        facts = super().probe()
        if usable_isas() == ["portable"]:
            _log.warning("Using the portable kernels, which are slow: %s.", _why_no_vectors())
        return facts


def _why_no_vectors() -> str:
    from ..shared.native._kernels import riscv_vectors

    bits, draft = riscv_vectors()
    if draft:
        return "this processor has the 0.7 draft of the vector extension, and not RVV 1.0"
    if not bits:
        return "this processor has no RVV 1.0, or the Linux kernel does not enable it"
    return (
        f"this install has none for the processor's {bits}-bit vectors; "
        f"reinstall hexinfer with HEXINFER_RVV_VLEN={bits}"
    )


@hookimpl
def hexinfer_adapter() -> Adapter:
    declared = native_platform("cpu_riscv", 10, onednn=True, profiles=(_K1,))
    return _RiscvAdapter(declared, machines=("riscv64",))
