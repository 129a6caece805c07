"""NVIDIA GPUs, and AMD ones through a ROCm build of torch."""

from ...domain.platform import DeviceFacts, Platform
from ...domain.units import GIB
from ...ports import Adapter, Kernels, KernelSettings, hookimpl
from .facts import PROFILES, probe_gpu


class CudaAdapter:
    ports_version = 1
    platform = Platform(
        name="cuda",
        priority=100,
        float32_activations=False,
        graphs_by_default=True,
        overhead=GIB,
        max_num_seqs=256,
        max_num_batched_tokens=8192,
        profiles=PROFILES,
    )

    def probe(self) -> DeviceFacts:
        return probe_gpu()

    def open(self, settings: KernelSettings) -> Kernels:
        from ..torch_device import TorchDevice

        return Kernels(device=TorchDevice("cuda"))


@hookimpl
def hexinfer_adapter() -> Adapter:
    return CudaAdapter()
