"""Grouped and FP8 weights, compiled for each GPU. The formats take turns."""

import attrs
import pytest
import torch
from adapters.triton.test_compiled import compiled, runtime  # noqa: F401

from hexinfer.ports import Expert, Router
from support.mla import V2_LITE_EXPERTS
from support.triton_ops import grouped_weight

# The most rows: enough for every kernel on Hopper and Ada, and for the first few elsewhere.
LAYERS = [
    ("sm_75", "q5_1", torch.float16, 16),
    ("sm_80", "q6_k", torch.bfloat16, 16),
    ("sm_86", "q8_0", torch.float16, 64),
    ("sm_89", "fp8_block", torch.bfloat16, 512),
    ("sm_90", "w4", torch.bfloat16, 512),
    ("sm_120", "nvfp4", torch.bfloat16, 16),
    ("gfx942", "awq", torch.bfloat16, 16),
]


@pytest.mark.parametrize(("gpu", "form", "dtype", "rows"), LAYERS, ids=str)
def test_layers_fit(gpu, form, dtype, rows, runtime, compiled):  # noqa: F811
    weight = grouped_weight(form, 1024, 1024, fp8_inputs="fp8" in form)
    x, out = torch.zeros(2, rows, 1024, dtype=dtype)
    runtime.linear.bind(x, runtime.linear.pack([weight]), out, residual=out)
    if gpu == "sm_89":
        assert any("e4m3.e4m3" in kernel.asm["ptx"] for kernel in compiled)
    if gpu == "sm_90":
        # Speed rests on this: codes arrive ahead, and no decoded weight visits shared memory.
        tiled = [kernel.asm["ttgir"] for kernel in compiled if kernel.name == "group_matmul"]
        assert tiled and all("async_copy" in code and "local_alloc %" not in code for code in tiled)


@pytest.mark.parametrize(("gpu", "form"), [("sm_90", "mxfp4"), ("gfx942", "q4_k")])
def test_experts_fit(form, runtime):  # noqa: F811
    spec = attrs.evolve(V2_LITE_EXPERTS, count=8, width=512, inner=512)
    layer = grouped_weight(form, 512, 512)
    router, x = Router(torch.zeros(8, 512)), torch.zeros(8, 512, dtype=torch.bfloat16)
    runtime.experts.bind(x, runtime.experts.pack(spec, router, [Expert(*[layer] * 3)] * 8), x)
