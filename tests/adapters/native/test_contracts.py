"""Every built-in CPU adapter, on every ISA of this processor, through the public suite."""

import platform

import attrs
import pytest

from hexinfer.adapters import cpu_portable, cpu_x86, reference
from hexinfer.adapters.shared.native.adapter import usable_isas
from hexinfer.testing import AdapterContract


class TestReference(AdapterContract):
    adapter = reference.hexinfer_adapter()


@pytest.mark.native
class NativeContract(AdapterContract):
    __test__ = False
    # The other one that they list is the reference adapter's.
    attention_backends = ("cpu_attn", "turboquant")


class TestPortable(NativeContract):
    __test__ = True
    adapter = cpu_portable.hexinfer_adapter()


if platform.machine().lower() in cpu_x86.hexinfer_adapter().machines:
    for isa in usable_isas():
        adapter = attrs.evolve(cpu_x86.hexinfer_adapter(), isa=isa)
        name = f"TestX86_{isa}"
        globals()[name] = type(name, (NativeContract,), {"__test__": True, "adapter": adapter})
