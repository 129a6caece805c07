import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from hexinfer.adapters.shared.native.onednn import open_session
from hexinfer.ports import KernelSettings, StepShape, Weight
from hexinfer.wiring import open_runtime
from support.memory import resident_bytes

# oneDNN reads its ISA limit once, so each needs a process.
EXACTNESS = """
import torch
from hexinfer.adapters.shared.native.onednn import open_session
from hexinfer.ports import InputQuantization, KernelSettings, StepShape, Weight
from hexinfer.wiring import open_runtime

linear = open_runtime("cpu", KernelSettings(linear_backend="onednn", threads=2)).linear
torch.manual_seed(0)
cases = [(torch.full((m, k), v), torch.full((40, k), v))
         for m in (1, 37) for k, v in ((576, 127), (4097, -128), (4097, 127))]
cases += [(torch.randint(-128, 128, (m, k)), torch.randint(low, 128, (200, k)))
          for m in (1, 5, 130) for k in (33, 576, 4097) for low in (-128, 100)]
for x, w in cases:
    unit = InputQuantization(scale=1)
    weight = Weight(values=w.to(torch.int8), scale=torch.ones(len(w)), inputs=unit)
    out = torch.zeros(len(x), len(w))
    linear.bind(x.float(), linear.pack([weight]), out).run(StepShape(len(x)))
    assert out.equal((x.double() @ w.double().T).float()), (x.shape, w.shape)
print(open_session(1).inexact)
"""


@pytest.mark.parametrize("isa", ["AVX2", "AVX512_CORE", "ALL"])
def test_int8_sums_are_exact_with_or_without_vnni(isa):
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": isa}
    run = subprocess.run(
        [sys.executable, "-c", EXACTNESS], env=environment, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert isa == "ALL" or run.stdout == "True\n"


@pytest.mark.native
def test_the_primitive_cache_is_bounded():
    linear = open_runtime("cpu", KernelSettings(linear_backend="onednn")).linear
    from hexinfer.adapters.shared.native._onednn import MOST_PRIMITIVES

    rows = MOST_PRIMITIVES + 20
    out = torch.zeros(rows, 32)
    command = linear.bind(
        torch.ones(rows, 32), linear.pack([Weight(values=torch.ones(32, 32))]), out
    )
    for count in (*range(1, rows + 1), 1):
        command.run(StepShape(count))
    assert linear.packer._library.cached_primitives == MOST_PRIMITIVES
    assert (out == 32).all()


def test_packed_weights_are_released_with_their_owner():
    linear = open_runtime("cpu", KernelSettings(linear_backend="onednn")).linear
    packed = linear.pack([Weight(values=torch.ones(4096, 4096))])
    held, size = resident_bytes(), packed.nbytes
    del packed
    assert held - resident_bytes() > 0.9 * size


@pytest.mark.native
@pytest.mark.parametrize("shape", [(4,), (0, 4)])
def test_the_module_refuses_weights_that_are_no_dense_matrix(shape):
    for weights in (np.ones(shape, np.float32), np.ones((4, 4)), np.ones((4, 6), np.int8).T):
        with pytest.raises(ValueError, match="dense"):
            open_session(1).pack(weights)
