"""The recurrent kernels, compiled at Qwen3.5's and Nemotron-H's own sizes."""

import pytest
import torch
from adapters.triton.test_compiled import compiled, runtime  # noqa: F401

from hexinfer.ports import Norm
from hexinfer.ports.ops.gates import GATED_NORM, SIGMOID_PRODUCT
from hexinfer.ports.ops.recurrent import MAMBA_SCAN
from support.recurrent import NEMOTRON_H, QWEN3_5, RecurrentWorkload


@pytest.mark.parametrize("gpu", ["sm_86", "sm_90", "gfx942"])
def test_what_qwen3_5_adds_fits(gpu, runtime, compiled):  # noqa: F811
    for op, spec in QWEN3_5.items():
        out = RecurrentWorkload(runtime, op, spec, [(32, [])], torch.bfloat16).out
    runtime[GATED_NORM].bind(out, out, Norm(torch.ones(4096), 1e-6), 128, out, gate_first=False)
    runtime[SIGMOID_PRODUCT].bind(out, out, out)
    scan = next(kernel.asm for kernel in compiled if kernel.name == "scan_chunks")
    if gpu == "sm_90":
        # Speed rests on this: the walk is serial, so each chunk must arrive ahead of it.
        assert "wgmma" in scan["ptx"] and "cp.async" in scan["ptx"]


@pytest.mark.parametrize("gpu", ["sm_90"])
def test_what_nemotron_h_adds_fits(runtime):  # noqa: F811
    RecurrentWorkload(runtime, MAMBA_SCAN, NEMOTRON_H, [(32, [])], torch.bfloat16)
