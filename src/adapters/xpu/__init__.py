"""Intel GPUs, through `torch.xpu`."""

from ...domain.errors import UnavailableError
from ...domain.platform import DeviceFacts, Platform, Profile
from ...domain.units import GIB
from ...ports import Adapter, Kernels, KernelSettings, hookimpl
from ..accelerator import with_free_memory

_PROFILES = tuple(
    Profile(name=key, adapter="xpu", device=DeviceFacts(name=name, total_memory=gibibytes * GIB))
    for key, name, gibibytes in (
        ("arc-b580", "Intel Arc B580", 12),
        # Each of its two stacks shows as a device.
        ("max-1550", "Intel Data Center GPU Max 1550 (one stack)", 64),
    )
)


class XpuAdapter:
    ports_version = 1
    platform = Platform(
        name="xpu",
        priority=90,
        float32_activations=False,
        graph_switches=("HEXINFER_XPU_ENABLE_GRAPH", "VLLM_XPU_ENABLE_XPU_GRAPH"),
        overhead=GIB,
        max_num_seqs=128,
        max_num_batched_tokens=2048,
        profiles=_PROFILES,
    )

    def probe(self) -> DeviceFacts:
        import torch

        if not torch.xpu.is_available():
            raise UnavailableError(f"torch {torch.__version__} sees no Intel GPU")
        device = torch.xpu.get_device_properties(torch.xpu.current_device())
        facts = DeviceFacts(name=device.name, total_memory=device.total_memory)
        return with_free_memory(facts, lambda: torch.xpu.mem_get_info()[0])

    def open(self, settings: KernelSettings) -> Kernels:
        from ..torch_device import TorchDevice

        return Kernels(device=TorchDevice("xpu"))


@hookimpl
def hexinfer_adapter() -> Adapter:
    return XpuAdapter()
