"""A user gets the best kernels for the emulated core, which ARM_CORE names."""

import os

import pytest
from adapters.cpu_arm.cores import OFFERED

from hexinfer import HexinferError
from hexinfer.adapters.cpu_arm import hexinfer_adapter
from hexinfer.wiring.discovery import installed_plugins
from hexinfer.wiring.selection import select_device

ISAS = OFFERED[os.environ["ARM_CORE"]]


def test_auto_takes_the_best_kernels():
    chosen = select_device(installed_plugins(), "auto")
    assert (chosen.adapter.platform.name, chosen.device.isa) == ("cpu_arm", ISAS[0])


@pytest.mark.parametrize("isa", ["avx2", *sorted({"neon_i8mm", "neon_dotprod"} - set(ISAS))])
def test_kernels_that_the_core_cannot_run_are_refused(isa, monkeypatch):
    monkeypatch.setenv("HEXINFER_CPU_ISA", isa)
    with pytest.raises(HexinferError, match=ISAS[0]):
        hexinfer_adapter().probe()
