"""Grouped and FP8 layers at sizes that reach every kernel, which the contracts' sizes do not."""

import pytest
import torch

from hexinfer.adapters.cuda.device import CudaDevice
from hexinfer.adapters.cuda.facts import probe_gpu
from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.adapters.shared.triton.runtime import triton_kernels
from hexinfer.ports import StepShape
from hexinfer.ports.ops.linear import LINEAR
from hexinfer.testing.oracles.linear import dequantized
from support.triton_ops import grouped_weight, relative_error

ROWS = (1, 2, 16, 17, 33, 65, 200, 600)


def hold(linear, form, dtype, allowed, inner=2304, **more):
    """A residual that is the output, in a chain: a kernel that starts early must still wait."""
    torch.manual_seed(0)
    weights = [grouped_weight(form, *shape, **more) for shape in ((inner, 2304), (2304, inner))]
    up, down = (dequantized(each.values, each.groups)[0].cuda() for each in weights)
    a, b = (torch.empty(600, width, dtype=dtype, device="cuda") for width in (2304, inner))
    chain = [
        linear.bind(x, linear.pack([weight]), out, residual=out)
        for weight, x, out in zip(weights, (a, b), (b, a), strict=True)
    ]
    for rows in ROWS:
        x, y = a.normal_()[:rows].double(), b.normal_()[:rows].double()
        for command in chain:
            command.run(StepShape(rows))
        middle = b[:rows].double()
        assert relative_error(middle, x @ up.T + y) < allowed, rows
        assert relative_error(a[:rows], middle @ down.T + x) < allowed, rows


@pytest.mark.parametrize(
    ("form", "dtype"),
    [("w4", torch.bfloat16), ("awq", torch.float16), ("fp8_block", torch.bfloat16)],
)
def test_every_count_of_rows_matches_float64(runtime, form, dtype):
    hold(runtime.linear, form, dtype, torch.finfo(dtype).eps)


@pytest.mark.parametrize("form", ["fp8", "fp8_block"])
def test_rounded_inputs_cost_what_e4m3_does(runtime, form):
    hold(runtime.linear, form, torch.bfloat16, 0.028, fp8_inputs=True)


@pytest.mark.parametrize(("form", "allowed"), [("q4_k", 2**-7), ("fp8", 0.028)])
def test_a_wide_layers_tiles_compute_the_same(runtime, form, allowed):
    hold(runtime.linear, form, torch.bfloat16, allowed, inner=17_408, fp8_inputs=form == "fp8")


@pytest.mark.parametrize("capability", [(7, 5), (8, 6)])
def test_older_cards_tiles_compute_the_same(capability):
    facts = probe_gpu()
    if facts.cuda_capability is None or facts.cuda_capability < capability:
        pytest.skip("this card is older")
    kernels = triton_kernels(CudaDevice(()), facts, choose_tuning(capability, 64 << 10, 40))
    hold(kernels.ops[LINEAR], "q4_k", torch.float16, torch.finfo(torch.float16).eps)
