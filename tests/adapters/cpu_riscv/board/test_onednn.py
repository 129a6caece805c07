"""The oneDNN backend, which on RISC-V is Debian's build."""

import pytest
import torch
from adapters.emulated.scenarios import generate, on_x86

from hexinfer.adapters.cpu_riscv import hexinfer_adapter
from hexinfer.domain import DType
from hexinfer.ports import InputQuantization, KernelSettings, StepShape, Weight
from hexinfer.wiring import open_runtime


@pytest.mark.parametrize("inputs", [1, 17, 31, 33, 96, 4097])
def test_int8_sums_are_exact(inputs):
    settings = KernelSettings(activation_dtype=DType.FLOAT32, linear_backend="onednn", threads=1)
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


# Only these have no float layer, where oneDNN would sum in an order of its own.
@pytest.mark.parametrize("name", ["w8a8", "dynamic-asymmetric", "static-symmetric"])
def test_onednn_has_the_int8_logprobs_of_x86(name):
    assert generate(name, linear_backend="onednn") == on_x86(name)
