"""The emulated processor, as the tests that run on it see it."""

import platform

from hexinfer.adapters import cpu_arm, cpu_riscv
from hexinfer.adapters.shared.native import usable_isas

ADAPTER = {"aarch64": cpu_arm, "riscv64": cpu_riscv}[platform.machine()].hexinfer_adapter()
BEST, *_ = usable_isas()
LESSER = [isa for isa in usable_isas()[1:] if isa != "portable"]
# RISC-V's lesser ISAs differ from the best only in how they widen floats.
INT8_ISAS = [BEST, *LESSER] if platform.machine() == "aarch64" else [BEST]
