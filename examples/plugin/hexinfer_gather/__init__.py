"""The declaration. Planning imports it, so it leaves torch to `open`."""

import os

from hexinfer.domain import DeviceFacts, LinearBackendSpec, Op, Platform
from hexinfer.ports import Adapter, Kernels, KernelSettings, hookimpl


class GatherAdapter:
    ports_version = 1
    platform = Platform(
        name="gather",
        ops=frozenset({Op.EMBED}),
        # Our op cannot read another's packed output head, so a tied table is kept twice.
        linear_backends=(LinearBackendSpec(name="torch", shares_tied_weights=False),),
        host_memory=True,
    )

    def probe(self) -> DeviceFacts:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return DeviceFacts(name="This CPU", total_memory=memory, cores=os.cpu_count() or 1)

    def open(self, settings: KernelSettings) -> Kernels:
        from .embed import GatherEmbed

        return Kernels(embed=GatherEmbed())


@hookimpl
def hexinfer_adapter() -> Adapter:
    return GatherAdapter()
