"""Plain torch: the readable form of every op, and the fallback for any op or processor."""

from ...domain.cache.turboquant import TURBOQUANT_BACKEND
from ...domain.platform.declaration import (
    REFERENCE_BACKEND,
    REFERENCE_MLA,
    REFERENCE_SPARSE_MLA,
    DeviceFacts,
    LinearBackendSpec,
    Platform,
    WeightFormat,
)
from ...ports import Adapter, Kernels, KernelSettings, hookimpl
from ..shared.host import HOST_OVERHEAD, host_facts
from ..shared.op_table import op_names
from . import ops


class ReferenceAdapter:
    ports_version = 1
    platform = Platform(
        name="reference",
        backends=(REFERENCE_BACKEND, TURBOQUANT_BACKEND, REFERENCE_MLA, REFERENCE_SPARSE_MLA),
        ops=op_names(ops),
        linear_backends=(LinearBackendSpec(name="torch", weight_formats=tuple(WeightFormat)),),
        priority=-100,
        host_memory=True,
        overhead=HOST_OVERHEAD,
    )

    def probe(self) -> DeviceFacts:
        return host_facts()

    def open(self, settings: KernelSettings) -> Kernels:
        from ..shared.torch_device import TorchDevice
        from .runtime import reference_kernels

        return reference_kernels(TorchDevice())


@hookimpl
def hexinfer_adapter() -> Adapter:
    return ReferenceAdapter()
