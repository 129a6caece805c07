"""Binding compiles each kernel. Here it does so for GPUs that are absent, and runs nothing."""

import functools
import re
from types import SimpleNamespace

import attrs
import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from hexinfer.adapters.cuda.kernels.copy import copy_corner
from hexinfer.adapters.cuda.tuning import choose_tuning
from hexinfer.adapters.shared.triton.launch import Launch
from hexinfer.domain import (
    AttentionSpec,
    ClampedGate,
    DType,
    ExpertsSpec,
    KVDType,
    kv_dtype_refusal,
)
from hexinfer.domain.dtypes import DENSE_KV_DTYPES, MODEL_DTYPES
from hexinfer.ports import (
    CLAMPED_EXPERTS,
    GEGLU,
    GELU_EXPERTS,
    GELU_PRODUCT,
    RMS_NORM,
    SCALE,
    Expert,
    InputQuantization,
    Norm,
    Router,
    SampleResults,
    SampleSettings,
    Scaling,
    Weight,
)
from hexinfer.ports.tensors import torch_dtype
from hexinfer.wiring import open_runtime
from support.triton_ops import Workload, grouped_weight, host_adapter

# The most shared memory that one program may use, in KiB.
GPUS = {
    "sm_75": 64,
    "sm_80": 163,
    "sm_86": 99,
    "sm_89": 99,
    "sm_90": 227,
    "sm_120": 99,
    "gfx942": 64,
}


def capability(gpu):
    return divmod(int(gpu[3:]), 10) if gpu.startswith("sm_") else None


def adapter(gpu):
    return host_adapter(choose_tuning(capability(gpu), GPUS[gpu] << 10, 132), capability(gpu))


def eligible(dtypes):
    return [
        (gpu, dtype)
        for gpu in GPUS
        for dtype in dtypes
        if kv_dtype_refusal(KVDType(dtype), adapter(gpu).facts) is None
    ]


def check_matmuls_are_deep_enough(kernel):
    """Four threads share a row of an operand. Given too much each, they silently sum wrongly."""
    operand = r"tt\.dot .*? tensor<\d+x(\d+)x\w+, #ttg.dot_op<{opIdx = 0, [^>]*kWidth = (\d+)"
    for depth, held in re.findall(operand, kernel.asm["ttgir"]):
        assert int(depth) >= 4 * int(held), kernel.name


def check_descriptors_are_set(kernel):
    """ptxas 12.8 may build a matmul's descriptor from uniform registers that it never wrote."""
    if "wgmma" not in kernel.asm["ptx"]:
        return
    sass = kernel.asm["sass"]
    for found in re.finditer(r"UIADD3(?:\.X)? UR\d+, (?:UP\d, )?UR(\d+)", sass):
        number, before = int(found[1]), sass[: found.start()]
        written = rf"UR{number}\b|\.(?:64|WIDE\S*) UR{number - 1}\b"
        assert re.search(written, before), f"{kernel.name}: {found[0]}"


@triton.jit
def widen(codes, out):
    tl.store(out, tl.load(codes).to(tl.bfloat16))


@functools.cache
def convert_fp8_for_ada_first():
    """Triton keeps the conversions that it chose for a process's first GPU. Ada's suit the rest."""
    source = ASTSource(widen, {"codes": "*fp8e4nv", "out": "*bf16"})
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.always_compile = True
        triton.compile(source, GPUTarget("cuda", 89, 32))


@pytest.fixture
def compiled(gpu, monkeypatch):
    """The kernels that get compiled. At the end, each must fit the GPU."""
    convert_fp8_for_ada_first()
    nvidia = capability(gpu) is not None
    target = GPUTarget("cuda", int(gpu[3:]), 32) if nvidia else GPUTarget("hip", gpu, 64)
    driver = SimpleNamespace(
        get_current_target=lambda: target,
        get_current_device=lambda: gpu,
        get_current_stream=lambda device: 0,
    )
    kernels = []
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(CompiledKernel, "_init_handles", lambda kernel: kernels.append(kernel))
    yield kernels
    assert kernels, "Nothing was compiled. Is TRITON_INTERPRET set?"
    for kernel in kernels:
        assert kernel.asm["cubin" if nvidia else "hsaco"]
        assert kernel.metadata.shared <= GPUS[gpu] << 10, kernel.name
        if nvidia:
            check_matmuls_are_deep_enough(kernel)
            check_descriptors_are_set(kernel)
            assert kernel.metadata.launch_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"])


@pytest.fixture
def runtime(gpu, compiled):
    return open_runtime(adapter(gpu))


def bind_attention(gpu, runtime, spec, kv_dtype, length=40):
    """A long context compiles split-KV too."""
    sixteen_bits = torch.float16 if gpu == "sm_75" else torch.bfloat16
    dtype = torch_dtype(DType(kv_dtype)) if kv_dtype in MODEL_DTYPES else sixteen_bits
    workload = Workload(runtime, spec, [(length, 2)], dtype, kv_dtype)
    norm = Norm(torch.ones(spec.head_size), 1e-6)
    qkv = torch.zeros(2, (spec.heads + 2 * spec.kv_heads) * spec.head_size, dtype=dtype)
    workload.bind_attend().after(workload.bind_store(qkv, query_norm=norm, key_norm=norm))


@pytest.mark.parametrize(("gpu", "kv_dtype"), eligible(DENSE_KV_DTYPES))
def test_attention_fits_in_every_eligible_dtype(gpu, runtime, kv_dtype):
    bind_attention(gpu, runtime, AttentionSpec(32, 8, 128), kv_dtype)


@pytest.mark.parametrize(("gpu", "kv_dtype"), eligible(["float32", "float16"]))
def test_the_widest_heads_fit(gpu, runtime, kv_dtype):
    bind_attention(gpu, runtime, AttentionSpec(8, 4, 256, window=4096), kv_dtype, 1100)


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "gfx942"])
def test_attention_with_horizons_fits(runtime):
    workload = Workload(runtime, AttentionSpec(32, 8, 128), [(40, 2)], torch.float16, "float16")
    workload.batch = attrs.evolve(workload.batch, horizons=workload.batch.positions)
    workload.bind_attend()


@pytest.mark.parametrize("gpu", ["sm_75", "gfx942"])
@pytest.mark.parametrize("up", [True, False])
def test_a_mirror_s_copies_fit(compiled, up):
    Launch(copy_corner, warps=4, matrix=torch.zeros(7, 64, dtype=torch.int32), stride=64, UP=up)


@pytest.mark.parametrize(("gpu", "dtype"), eligible(MODEL_DTYPES))
def test_float_products_fit(runtime, dtype):
    x, out = torch.zeros(2, 256, 1024, dtype=torch_dtype(dtype))
    weight, norm = (
        Weight(values=torch.zeros(1024, 1024, dtype=x.dtype)),
        Norm(torch.ones(1024), 1e-6),
    )
    runtime.gated_linear.bind(x, runtime.gated_linear.pack(weight, weight), out, norm=norm)
    rows, logits = torch.zeros(256, dtype=torch.int32), torch.zeros(256, 1024)
    runtime.linear.bind(x, runtime.linear.pack([weight]), logits, rows=rows)


@pytest.mark.parametrize("gpu", GPUS)
def test_int8_products_fit_and_use_tensor_cores_where_triton_does(
    gpu, runtime, compiled, monkeypatch
):
    monkeypatch.setattr(CompiledKernel, "run", lambda *arguments: None)  # packing quantises
    x, out = torch.zeros(2, 1024, 1024, dtype=torch.float16)
    weight = Weight(values=x, quantize=True, inputs=InputQuantization(symmetric=False))
    runtime.linear.bind(x, runtime.linear.pack([weight]), out, residual=out)
    products = [kernel for kernel in compiled if kernel.name == "matmul"]
    assert products
    if gpu not in ("sm_75", "gfx942"):
        assert all("s32.s8.s8" in kernel.asm["ptx"] for kernel in products)


@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "gfx942"])
def test_what_gemma_adds_fits(gpu, runtime):
    bind_attention(gpu, runtime, AttentionSpec(8, 4, 256, softcap=50.0), "float16", 1100)
    x, out = torch.zeros(2, 1, 2304, dtype=torch.float16)
    weight = Weight(values=torch.zeros(2304, 2304, dtype=x.dtype))
    runtime[GEGLU].bind(x, runtime[GEGLU].pack(weight, weight), out)
    runtime[RMS_NORM].bind(x, Norm(torch.ones(2304), 1e-6), out, residual=out)
    runtime[SCALE].bind(x, Scaling(softcap=30.0), x)


@pytest.mark.parametrize("gpu", ["sm_90"])
def test_what_gpt_oss_adds_fits(runtime, compiled):
    spec = AttentionSpec(64, 8, 64, sinks=True)
    Workload(runtime, spec, [(40, 2)], torch.bfloat16, "bfloat16").bind_attend(sinks=torch.ones(64))
    assert any("warp_specialize" in kernel.asm["ttgir"] for kernel in compiled)
    clamp, bias = ClampedGate(limit=7.0, alpha=1.702), torch.zeros(320)
    experts = ExpertsSpec(count=4, chosen=2, width=320, inner=320, normalized=True, clamp=clamp)
    layer, x = grouped_weight("mxfp4", 320, 320), torch.zeros(4, 320, dtype=torch.bfloat16)
    expert = Expert(layer, layer, torch.zeros(320, 320, dtype=x.dtype), (bias,) * 3)
    op, router = runtime[CLAMPED_EXPERTS], Router(torch.zeros(4, 320), logit_bias=bias[:4])
    op.bind(x, op.pack(experts, router, [expert] * 4), x)


@pytest.mark.parametrize("gpu", ["sm_86"])
def test_heads_of_512_fit(gpu, runtime):
    bind_attention(gpu, runtime, AttentionSpec(32, 4, 512), "bfloat16")


@pytest.mark.parametrize("gpu", ["sm_90"])
def test_what_gemma_4_adds_fits(runtime):
    x, layer = torch.zeros(4, 320, dtype=torch.bfloat16), torch.zeros(320, 320).bfloat16()
    runtime[GELU_PRODUCT].bind(x, x, x)
    spec = ExpertsSpec(count=4, chosen=2, width=320, inner=320, normalized=True, gelu=True)
    router = Router(torch.zeros(4, 320), gains=torch.ones(320), scales=torch.ones(4))
    weight = runtime[GELU_EXPERTS].pack(spec, router, [Expert(layer, layer, layer)] * 4)
    runtime[GELU_EXPERTS].bind(x, weight, x, norm=Norm(torch.ones(320), 1e-6))


@pytest.mark.parametrize("gpu", GPUS)
def test_sampling_fits(runtime):
    logits, integers, floats = (
        torch.zeros(2, 128_256),
        torch.zeros(2, dtype=torch.int32),
        torch.zeros(2),
    )
    reals = ("temperature", "top_p", "min_p", "uniform", "edit_penalties", "edit_biases")
    fields = {
        name: floats if name in reals else integers for name in attrs.fields_dict(SampleSettings)
    }
    settings = SampleSettings(**fields | {"masks": torch.zeros(2, 4008, dtype=torch.int32)})
    results = SampleResults(
        tokens=integers,
        ranks=integers,
        logprobs=floats,
        top_tokens=integers[:, None],
        top_logprobs=floats[:, None],
    )
    runtime.sample.bind(logits, settings, results, vocabulary=128_000)


@pytest.mark.parametrize("gpu", ["sm_90"])
@pytest.mark.parametrize(
    ("spec", "kv_dtype", "own"),
    [
        (AttentionSpec(9, 3, 64, window=4096), "fp8_e4m3", True),
        (AttentionSpec(32, 8, 128, softcap=50.0), "float16", False),
    ],
)
def test_hopper_has_its_own_prefill_for_plain_attention(runtime, compiled, spec, kv_dtype, own):
    Workload(runtime, spec, [(40, 2)], torch.float16, kv_dtype).bind_attend()
    code = next(kernel.asm["ttgir"] for kernel in compiled if kernel.name == "prefill")
    assert ("warp_specialize" in code) == own
