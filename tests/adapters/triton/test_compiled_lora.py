"""LoRA's kernels, compiled for an 8B model's layers."""

import pytest
import torch
from adapters.triton.test_compiled import adapter, compiled  # noqa: F401

from hexinfer.ports import Norm
from hexinfer.ports.ops.lora import LORA, LoraWeights
from hexinfer.wiring import open_runtime


@pytest.mark.parametrize(
    ("gpu", "dtype", "rank", "rows"),
    [
        ("sm_75", torch.float16, 16, 64),
        ("sm_90", torch.bfloat16, 64, 2048),
        ("gfx942", torch.bfloat16, 8, 64),
    ],
)
def test_the_kernels_fit(gpu, dtype, rank, rows, compiled):  # noqa: F811
    op, slots = open_runtime(adapter(gpu))[LORA], torch.empty(rows, dtype=torch.int32)
    x, both, out = (torch.empty(rows, width, dtype=dtype) for width in (4096, 1024, 512))
    weights = LoraWeights(
        outputs=(512, 512),
        a=torch.empty(4, 2, rank, 4096, dtype=dtype),
        b=torch.empty(4, 32, rank, 32, dtype=dtype),
        ranks=torch.empty(4, 2, dtype=torch.int32),
    )
    op.bind_gated(x, weights, slots, both, out, norm=Norm(torch.empty(4096), 1e-5))
    op.bind(x, weights, slots[:64], both)
    assert {kernel.name for kernel in compiled} == {"shrink", "expand"}
