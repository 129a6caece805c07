"""NVIDIA GPUs, and AMD ones through a ROCm build of torch."""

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
from .facts import PROFILES, probe_gpu


class CudaAdapter:
    ports_version = 1
    platform = Platform(
        name="cuda",
        backends=(
            TURBOQUANT_BACKEND,
            MLA_SPARSE,
            TRITON_MLA,
            TRITON_ATTENTION,
            REFERENCE_BACKEND,
            REFERENCE_MLA,
            REFERENCE_SPARSE_MLA,
        ),
        ops=TRITON_OPS,
        linear_backends=(TRITON_LINEAR,),
        priority=100,
        float32_activations=False,
        graphs_by_default=True,
        mixed_graphs=True,
        captures_collectives=True,
        overhead=GIB,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        profiles=PROFILES,
    )

    def probe(self) -> DeviceFacts:
        return probe_gpu()

    def open(self, settings: KernelSettings) -> Kernels:
        from triton.runtime import driver

        from ..shared.triton.runtime import triton_kernels
        from .device import CudaDevice
        from .prefill import bind_hopper_prefill, hopper_latent_prefill
        from .tuning import choose_tuning

        facts, device = probe_gpu(), CudaDevice(settings.graph_buckets, settings.mixed_buckets)
        limits = driver.active.utils.get_device_properties(device.torch_device.index)
        tuning = choose_tuning(
            facts.cuda_capability, limits["max_shared_mem"], limits["multiprocessor_count"]
        )
        return triton_kernels(device, facts, tuning, bind_hopper_prefill, hopper_latent_prefill)


@hookimpl
def hexinfer_adapter() -> Adapter:
    return CudaAdapter()
