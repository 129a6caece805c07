"""A CPU adapter: a declaration, and the ISAs that it may choose from."""

import os
import platform

import attrs

from ....domain.cache.turboquant import TURBOQUANT_BACKEND
from ....domain.checks import one_of
from ....domain.dtypes import DENSE_KV_DTYPES, Layout
from ....domain.errors import UnavailableError
from ....domain.platform.declaration import (
    REFERENCE_BACKEND,
    REFERENCE_MLA,
    REFERENCE_SPARSE_MLA,
    AttentionBackendSpec,
    DeviceFacts,
    LinearBackendSpec,
    Platform,
    Profile,
    WeightFormat,
)
from ....ports import Kernels, KernelSettings
from ..host import HOST_OVERHEAD, host_facts
from ..op_table import op_names
from . import ops

ISA_VARIABLE = "HEXINFER_CPU_ISA"

# HND is the faster: a task reads one head, and finds its tokens side by side.
_LAYOUTS = (Layout.HND, Layout.NHD)
_BACKEND = AttentionBackendSpec(
    name="cpu_attn",
    kv_dtypes=DENSE_KV_DTYPES,
    layouts=_LAYOUTS,
    prefix_lm=True,
    softcap=True,
    sinks=True,
)
_TURBOQUANT = attrs.evolve(TURBOQUANT_BACKEND, layouts=_LAYOUTS)
CPU_MLA = attrs.evolve(REFERENCE_MLA, name="cpu_mla")
CPU_SPARSE_MLA = attrs.evolve(REFERENCE_SPARSE_MLA, name="cpu_mla_sparse")
_REFERENCES = (REFERENCE_BACKEND, REFERENCE_MLA, REFERENCE_SPARSE_MLA)
_NATIVE = LinearBackendSpec(name="native", weight_formats=tuple(WeightFormat))
_ONEDNN = LinearBackendSpec(name="onednn", widens_floats=True, shares_tied_weights=False)


def native_platform(
    name: str, priority: int, *, onednn: bool, profiles: tuple[Profile, ...] = ()
) -> Platform:
    return Platform(
        name=name,
        backends=(_BACKEND, _TURBOQUANT, CPU_MLA, CPU_SPARSE_MLA, *_REFERENCES),
        ops=op_names(ops),
        linear_backends=(_NATIVE, _ONEDNN) if onednn else (_NATIVE,),
        priority=priority,
        host_memory=True,
        overhead=HOST_OVERHEAD,
        profiles=profiles,
    )


@attrs.frozen
class NativeAdapter:
    platform: Platform
    machines: tuple[str, ...] = ()
    """What `platform.machine()` must say. Empty for any."""
    isa: str | None = None
    """By default the one in `HEXINFER_CPU_ISA`, else the fastest that the processor has."""
    ports_version: int = 1

    def probe(self) -> DeviceFacts:
        return host_facts(self._chosen_isa())

    def open(self, settings: KernelSettings) -> Kernels:
        from .runtime import native_kernels

        return native_kernels(self._chosen_isa(settings.float_weights), settings, _BACKEND.name)

    def _chosen_isa(self, float_weights: bool = False) -> str:
        if self.machines and platform.machine().lower() not in self.machines:
            raise UnavailableError(f"the processor is {platform.machine()}, not {self.machines[0]}")
        usable, variants = usable_isas(), bfloat16_variants()
        fastest = variants.get(usable[0], usable[0]) if float_weights else usable[0]
        chosen = self.isa or os.environ.get(ISA_VARIABLE) or fastest
        return one_of(f"{ISA_VARIABLE}, on this processor,", chosen, [*variants.values(), *usable])


def usable_isas() -> list[str]:
    """All give the same bits. The fastest comes first."""
    # torch first: the kernels then use its OpenMP runtime, and it is not handed the system's.
    import torch  # noqa: F401

    try:
        from ._kernels import usable_isas as ask
    except ImportError as error:
        raise UnavailableError(
            f"the native kernels are not built ({error}); install a C++20 compiler and Python's "
            "headers, then reinstall hexinfer",
            hardware_present=True,
        ) from None
    return ask()


def bfloat16_variants() -> dict[str, str]:
    """For each usable ISA with a matrix unit, the name under which it takes bfloat16 there too.

    Those kernels round activations to bfloat16, so their bits are their own. Only a model with
    float weights gets them unasked.
    """
    usable_isas()
    from ._kernels import bfloat16_variants as ask

    return ask()
