"""Intel GPUs, through `torch.xpu`: SYCL kernels for attention, and Triton's for the rest."""

import attrs

from ...domain.cache.turboquant import TURBOQUANT_BACKEND
from ...domain.platform.declaration import (
    REFERENCE_BACKEND,
    REFERENCE_MLA,
    REFERENCE_SPARSE_MLA,
    DeviceFacts,
    Platform,
)
from ...domain.units import GIB
from ...ports import Adapter, Kernels, KernelSettings, hookimpl
from ..shared.triton.declaration import (
    MLA_SPARSE,
    TRITON_ATTENTION,
    TRITON_LINEAR,
    TRITON_MLA,
    TRITON_OPS,
)
from .declaration import FLASH_ATTENTION
from .facts import PROFILES, probe_gpu
from .queue import Submit, on_current_stream

# What a work-group may use on every Xe.
_LOCAL_MEMORY = 64 << 10


@attrs.frozen(kw_only=True)
class XpuAdapter:
    """Another `tensor_device` and `submit` run the same code on another SYCL device."""

    tensor_device: str = "xpu"
    submit: Submit = on_current_stream

    ports_version = 1
    platform = Platform(
        name="xpu",
        backends=(
            TURBOQUANT_BACKEND,
            MLA_SPARSE,
            TRITON_MLA,
            FLASH_ATTENTION,
            TRITON_ATTENTION,
            REFERENCE_BACKEND,
            REFERENCE_MLA,
            REFERENCE_SPARSE_MLA,
        ),
        ops=TRITON_OPS,
        linear_backends=(TRITON_LINEAR,),
        priority=90,
        float32_activations=False,
        graph_switches=("HEXINFER_XPU_ENABLE_GRAPH", "VLLM_XPU_ENABLE_XPU_GRAPH"),
        overhead=GIB,
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        profiles=PROFILES,
    )

    def probe(self) -> DeviceFacts:
        return probe_gpu()

    def open(self, settings: KernelSettings) -> Kernels:
        import torch

        from ..shared.triton.runtime import triton_kernels
        from ..shared.triton.target import Target
        from ..shared.triton.tuning import Tuning
        from .attention import FlashAttention
        from .device import XpuDevice

        facts, device = self.probe(), XpuDevice(self.tensor_device, settings.graph_buckets)
        xe_cores = torch.xpu.get_device_properties(device.index).gpu_subslice_count
        tuning = Tuning(shared_memory=_LOCAL_MEMORY, processors=max(1, xe_cores))
        kernels = triton_kernels(device, facts, tuning)
        flash = FlashAttention(Target(device, facts, tuning), device.index, self.submit)
        return attrs.evolve(kernels, attention={FLASH_ATTENTION.name: flash, **kernels.attention})


@hookimpl
def hexinfer_adapter() -> Adapter:
    return XpuAdapter()
