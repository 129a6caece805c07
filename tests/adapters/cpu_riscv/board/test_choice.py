"""The kernels follow the emulated processor, which VLEN and RISCV_EXTENSIONS describe."""

import os

import pytest
import torch

from hexinfer import HexinferError
from hexinfer.adapters.cpu_riscv import hexinfer_adapter
from hexinfer.adapters.shared.native import usable_isas
from hexinfer.domain import DType
from hexinfer.ports import InputQuantization, KernelSettings, StepShape, Weight
from hexinfer.wiring import open_runtime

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


@pytest.mark.parametrize("backend", ["native", "onednn"])
@pytest.mark.parametrize("inputs", [1, 17, 31, 33, 96, 4097])
def test_int8_sums_are_exact_at_every_tile_height(backend, inputs):
    settings = KernelSettings(activation_dtype=DType.FLOAT32, linear_backend=backend, threads=1)
    linear = open_runtime(hexinfer_adapter(), settings).linear
    random = torch.Generator().manual_seed(inputs)
    x, values = (torch.randint(-128, 128, (rows, inputs), generator=random) for rows in (7, 33))
    scheme = InputQuantization(scale=1.0)
    weight = Weight(values=values.to(torch.int8), scale=torch.ones(33), inputs=scheme)
    out, expected = torch.empty(7, 33), (x @ values.T).float()
    command = linear.bind(x.float(), linear.pack([weight]), out)
    for rows in range(1, 8):
        out.zero_()
        command.run(StepShape(rows))
        assert torch.equal(out[:rows], expected[:rows])
