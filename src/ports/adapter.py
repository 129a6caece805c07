"""What a hardware plugin provides, and the pluggy hook that announces it."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import attrs
import pluggy

from ..domain.dtypes import DType
from ..domain.platform.declaration import DeviceFacts, Platform
from .device import Device
from .ops.attention import AttentionBackend
from .ops.experts import ExpertsOp
from .ops.int8_sums import Int8SumsOp
from .ops.latent import LatentBackend
from .ops.linear import EmbedOp, GatedLinearOp, LinearOp
from .ops.sample import SampleOp

PORTS_VERSION = 1
"""Goes up only when an existing port changes. A new op is a new Protocol, and needs no change."""

hookimpl = pluggy.HookimplMarker("hexinfer")
_hookspec = pluggy.HookspecMarker("hexinfer")


@attrs.frozen(kw_only=True)
class KernelSettings:
    """The part of a plan that an adapter needs in order to open."""

    activation_dtype: DType = DType.FLOAT32
    linear_backend: str = "auto"
    """An adapter is always handed one of the names that it declares."""
    threads: int = 1
    graph_buckets: tuple[int, ...] = ()
    """The decode batch sizes to capture, largest first. Empty when graphs are off."""


@attrs.frozen(kw_only=True)
class Kernels:
    """What an adapter implements. The reference adapter supplies whatever is left out."""

    device: Device | None = None
    embed: EmbedOp | None = None
    linear: LinearOp | None = None
    gated_linear: GatedLinearOp | None = None
    sample: SampleOp | None = None
    attention: Mapping[str, AttentionBackend] = attrs.Factory(dict)
    """By the names in `Platform.backends`."""
    latent_attention: Mapping[str, LatentBackend] = attrs.Factory(dict)
    """Likewise, the backends whose kind is MLA or sparse MLA."""
    experts: ExpertsOp | None = None
    int8_sums: Int8SumsOp | None = None


@attrs.frozen(kw_only=True)
class Runtime:
    """A device and every op, ready to bind."""

    device: Device
    embed: EmbedOp
    linear: LinearOp
    gated_linear: GatedLinearOp
    sample: SampleOp
    attention: Mapping[str, AttentionBackend]
    latent_attention: Mapping[str, LatentBackend]
    experts: ExpertsOp
    int8_sums: Int8SumsOp


@runtime_checkable
class Adapter(Protocol):
    """Importing one must be quick, and must need neither its hardware nor torch."""

    @property
    def ports_version(self) -> int:
        """The number that it was written for, as a literal."""

    @property
    def platform(self) -> Platform: ...

    def probe(self) -> DeviceFacts:
        """Describes this machine's device, or raises `UnavailableError` with the reason."""

    def open(self, settings: KernelSettings) -> Kernels: ...


class AdapterHooks:
    @_hookspec(firstresult=True)
    def hexinfer_adapter(self) -> Adapter | None:
        """Returns the plugin's adapter. It is called once, at start-up."""
