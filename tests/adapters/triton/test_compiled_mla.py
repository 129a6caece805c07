"""Latent attention and experts, compiled for each GPU at DeepSeek's own sizes."""

import attrs
import pytest
import torch
from adapters.triton.test_compiled import GPUS, compiled, runtime  # noqa: F401
from triton.compiler import CompiledKernel

from hexinfer.ports import Expert, Norm, Router
from support.mla import V2_LITE, V2_LITE_EXPERTS, V32, LatentWorkload

# Each kernel is built for each GPU. The dtypes take turns, and the tightest fit is among them.
DENSE = [
    ("sm_75", torch.float16, "float16"),
    ("sm_80", torch.bfloat16, "bfloat16"),
    ("sm_86", torch.bfloat16, "bfloat16"),
    ("sm_89", torch.bfloat16, "fp8_e4m3"),
    ("sm_90", torch.bfloat16, "bfloat16"),
    ("sm_120", torch.float16, "float16"),
    ("gfx942", torch.float32, "float32"),
]
SPARSE = [("sm_75", torch.float32, "float32"), *DENSE[1:-1], ("gfx942", torch.bfloat16, "bfloat16")]


def assert_pipelined_on_tensor_cores(kernels, name):
    """Speed rests on this: whole tiles of latents arrive ahead, each once for both products."""
    code = next(kernel.asm for kernel in kernels if kernel.name == name)
    copies = [line for line in code["ttgir"].splitlines() if "async_copy_global" in line]
    assert any("x512x!tt.ptr<bf16>" in line for line in copies)
    loads = [line for line in code["ttgir"].splitlines() if "tt.load" in line]
    assert sum("x512x!tt.ptr<bf16>" in line for line in loads) == 1  # the queries
    assert "f32.bf16.bf16" in code["ptx"]


@pytest.mark.parametrize(("gpu", "dtype", "kv_dtype"), DENSE, ids=str)
def test_16_heads_fit(gpu, dtype, kv_dtype, runtime, compiled):  # noqa: F811
    workload = LatentWorkload(runtime, V2_LITE, [(1100, 2)], dtype, kv_dtype)
    attend = workload.bind_attend()
    if gpu == "sm_90":
        attend.after(*workload.bind_stores())
        prefill = next(kernel for kernel in compiled if kernel.name == "prefill")
        assert "wgmma.mma_async.sync.aligned.m64n256k16" in prefill.asm["ptx"]
        assert_pipelined_on_tensor_cores(compiled, "decode")
        decode = next(kernel for kernel in compiled if kernel.name == "decode")
        assert 2 * decode.metadata.shared <= GPUS[gpu] << 10, "Two must share a processor."


@pytest.mark.parametrize(("gpu", "dtype", "kv_dtype"), SPARSE, ids=str)
def test_128_heads_and_their_indexer_fit(gpu, dtype, kv_dtype, runtime, compiled):  # noqa: F811
    workload = LatentWorkload(runtime, V32, [(40, 2)], dtype, kv_dtype)
    workload.bind_stores()
    workload.bind_select()
    workload.bind_attend_selected()
    if gpu == "sm_90":
        assert_pipelined_on_tensor_cores(compiled, "gather")


@pytest.mark.parametrize("gpu", GPUS)
def test_experts_fit(gpu, runtime, compiled, monkeypatch):  # noqa: F811
    monkeypatch.setattr(CompiledKernel, "run", lambda *arguments: None)  # packing quantises
    grouped = {"count": 8, "sigmoid": True, "groups": 4, "chosen_groups": 3, "group_leaders": 2}
    spec, quantize = attrs.evolve(V2_LITE_EXPERTS, **grouped), gpu in ("sm_75", "sm_86")
    gate = torch.zeros(spec.inner, spec.width, dtype=torch.float16)
    experts = [Expert(gate, gate, gate.view(spec.width, -1))] * spec.count
    router = Router(torch.zeros(spec.count, spec.width), torch.zeros(spec.count))
    weight = runtime.experts.pack(spec, router, experts, quantize=quantize)
    # Enough rows for every tile on Hopper, and for the first elsewhere.
    x = gate[: 256 if gpu == "sm_90" else 8]
    runtime.experts.bind(x, weight, x, norm=Norm(torch.ones(spec.width), 1e-6))
    if gpu not in ("sm_75", "gfx942"):
        products = [kernel.asm["ptx"] for kernel in compiled if kernel.name == "grouped_matmul"]
        assert products and all("mma" in code and "cp.async" in code for code in products)
