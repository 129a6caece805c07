"""The facts of the GPU that torch sees, and of some well-known ones."""

from pathlib import Path

from ...domain.errors import UnavailableError
from ...domain.platform.declaration import DeviceFacts, Profile
from ...domain.units import MIB
from ..shared.accelerator import with_free_memory
from ..shared.triton.declaration import require_triton

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd")


def _facts(
    name: str, total: int, capability: tuple[int, int] | None, bandwidth: int | None = None
) -> DeviceFacts:
    """An AMD GPU has no `capability`."""
    return DeviceFacts(
        name=name,
        total_memory=total,
        memory_bandwidth=bandwidth,
        cuda_capability=capability,
        measures_graph_memory=capability is not None,
    )


PROFILES = tuple(
    Profile(
        name=key, adapter="cuda", device=_facts(name, mebibytes * MIB, capability, rate * 10**9)
    )
    for key, name, mebibytes, capability, rate in (
        ("t4", "NVIDIA T4", 15_360, (7, 5), 320),
        ("a100", "NVIDIA A100 80GB", 81_920, (8, 0), 2039),
        ("rtx3090", "NVIDIA GeForce RTX 3090", 24_576, (8, 6), 936),
        ("l4", "NVIDIA L4", 23_034, (8, 9), 300),
        ("h100", "NVIDIA H100 80GB", 81_559, (9, 0), 3350),
        ("h200", "NVIDIA H200", 143_771, (9, 0), 4800),
        ("mi300x", "AMD Instinct MI300X", 196_608, None, 5300),
    )
)


def probe_gpu() -> DeviceFacts:
    import torch

    if not torch.cuda.is_available():
        if not any(Path(node).exists() for node in _DRIVER_NODES):
            raise UnavailableError("there is no NVIDIA or AMD GPU")
        raise UnavailableError(
            f"a GPU is present, and torch {torch.__version__} cannot use it; install a build of "
            "torch that matches its driver",
            hardware_present=True,
        )
    require_triton()
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # ROCm answers to torch.cuda too, with a capability that is not NVIDIA's.
    capability = None if torch.version.hip else (device.major, device.minor)
    facts = _facts(device.name, device.total_memory, capability)
    torch.cuda.empty_cache()  # what a closed engine left with torch is free too
    return with_free_memory(facts, lambda: torch.cuda.mem_get_info()[0])
