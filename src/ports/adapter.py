"""What a hardware plugin provides, and the pluggy hook that announces it."""

from collections.abc import Mapping
from typing import Protocol, cast, runtime_checkable

import attrs
import pluggy

from ..domain.dtypes import DType
from ..domain.platform.declaration import DeviceFacts, Platform
from .device import Device
from .ops.attention import AttentionBackend
from .ops.experts import EXPERTS, ExpertsOp
from .ops.int8_sums import INT8_SUMS, Int8SumsOp
from .ops.latent import LatentBackend
from .ops.linear import EMBED, GATED_LINEAR, LINEAR, EmbedOp, GatedLinearOp, LinearOp
from .ops.name import OpName, T
from .ops.sample import SAMPLE, SampleOp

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
    mixed_buckets: tuple[tuple[int, int], ...] = ()
    """Likewise the tokens and sequences of steps with a prompt, if it declares `mixed_graphs`."""
    float_weights: bool = False
    """No layer is quantised, so a matmul may round its input to the weights' dtype."""


def _from_table(name: OpName[T]) -> T | None:
    return cast(T, attrs.Factory(lambda kernels: kernels.ops.get(name), takes_self=True))


@attrs.frozen(kw_only=True)
class Kernels:
    """What an adapter implements. The reference adapter supplies whatever is left out."""

    device: Device | None = None
    attention: Mapping[str, AttentionBackend] = attrs.Factory(dict)
    """By the names in `Platform.backends`."""
    latent_attention: Mapping[str, LatentBackend] = attrs.Factory(dict)
    """Likewise, the backends whose kind is MLA or sparse MLA."""
    ops: Mapping[str, object] = attrs.Factory(dict)
    """By the names in `Platform.ops`. The six below may be given either way."""
    embed: EmbedOp | None = attrs.field(default=_from_table(EMBED))
    linear: LinearOp | None = attrs.field(default=_from_table(LINEAR))
    gated_linear: GatedLinearOp | None = attrs.field(default=_from_table(GATED_LINEAR))
    sample: SampleOp | None = attrs.field(default=_from_table(SAMPLE))
    experts: ExpertsOp | None = attrs.field(default=_from_table(EXPERTS))
    int8_sums: Int8SumsOp | None = attrs.field(default=_from_table(INT8_SUMS))

    @property
    def table(self) -> dict[str, object]:
        named: tuple[str, ...] = (EMBED, LINEAR, GATED_LINEAR, SAMPLE, EXPERTS, INT8_SUMS)
        given = {**self.ops, **{name: getattr(self, name) for name in named}}
        return {name: op for name, op in given.items() if op is not None}


@attrs.frozen(kw_only=True)
class Runtime:
    """A device and the whole table of ops, ready to bind: `runtime[RMS_NORM].bind(...)`."""

    device: Device
    attention: Mapping[str, AttentionBackend]
    latent_attention: Mapping[str, LatentBackend]
    ops: Mapping[str, object]

    def __getitem__(self, name: OpName[T]) -> T:
        return cast(T, self.ops[name])

    def replacing(self, name: OpName[T], op: T) -> "Runtime":
        return attrs.evolve(self, ops={**self.ops, name: op})

    @property
    def embed(self) -> EmbedOp:
        return self[EMBED]

    @property
    def linear(self) -> LinearOp:
        return self[LINEAR]

    @property
    def gated_linear(self) -> GatedLinearOp:
        return self[GATED_LINEAR]

    @property
    def sample(self) -> SampleOp:
        return self[SAMPLE]

    @property
    def experts(self) -> ExpertsOp:
        return self[EXPERTS]

    @property
    def int8_sums(self) -> Int8SumsOp:
        return self[INT8_SUMS]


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
