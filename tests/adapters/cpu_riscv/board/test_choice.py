"""The kernels follow the emulated processor, which VLEN and RISCV_EXTENSIONS describe."""

import os

import pytest

from hexinfer import HexinferError
from hexinfer.adapters.cpu_riscv import hexinfer_adapter
from hexinfer.adapters.shared.native import usable_isas

VLEN = int(os.environ["VLEN"])
EXTENSIONS = os.environ["RISCV_EXTENSIONS"].split()


def test_the_best_kernels_for_the_processor_are_chosen():
    expected = "_".join([f"rvv{VLEN}", *EXTENSIONS]) if VLEN else "portable"
    assert hexinfer_adapter().probe().isa == expected


def test_only_a_board_without_vectors_is_warned(caplog):
    hexinfer_adapter().probe()
    assert ("portable kernels" in caplog.text and "no RVV 1.0" in caplog.text) == (VLEN == 0)


@pytest.mark.parametrize(
    ("vectors", "reason"), [((0, True), "0.7 draft"), ((2048, False), "HEXINFER_RVV_VLEN=2048")]
)
def test_a_board_with_vectors_that_cannot_be_used_is_told_why(vectors, reason, caplog, monkeypatch):
    monkeypatch.setattr(
        "hexinfer.adapters.shared.native._kernels.usable_isas", lambda: ["portable"]
    )
    monkeypatch.setattr("hexinfer.adapters.shared.native._kernels.riscv_vectors", lambda: vectors)
    assert hexinfer_adapter().probe().isa == "portable"
    assert reason in caplog.text


def test_kernels_for_another_length_are_refused(monkeypatch):
    monkeypatch.setenv("HEXINFER_CPU_ISA", "rvv256" if VLEN == 128 else "rvv128")
    with pytest.raises(HexinferError, match=usable_isas()[0]):
        hexinfer_adapter().probe()
