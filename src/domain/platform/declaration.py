"""The facts that an adapter declares. An ability that is not declared is absent."""

from collections.abc import Callable, Mapping
from enum import StrEnum

import attrs

from ..cache.spec import CacheSpec, dense_cache
from ..dtypes import DENSE_KV_DTYPES, MODEL_DTYPES, DType, KVDType, Layout
from ..model.latent import LATENT_KV_DTYPES, latent_cache
from ..model.spec import AttentionKind, ModelSpec


class Op(StrEnum):
    """The ops that every model runs, besides attention. `hexinfer.ports` names the others."""

    EMBED = "embed"
    LINEAR = "linear"
    GATED_LINEAR = "gated_linear"
    SAMPLE = "sample"


class WeightFormat(StrEnum):
    """What a linear op reads."""

    FLOAT = "float"
    W8A8 = "w8a8"
    GROUPED = "grouped"
    """Whole codes of 2 to 8 bits, in any `GroupFormat`."""
    FP8 = "fp8"
    """Any `GroupFormat` whose codes are FP8."""


@attrs.frozen(kw_only=True)
class AttentionBackendSpec:
    """What one attention backend serves."""

    name: str
    kv_dtypes: tuple[KVDType, ...]
    layouts: tuple[Layout, ...]
    """The one it prefers comes first."""
    dtypes: tuple[DType, ...] = MODEL_DTYPES
    kind: AttentionKind = AttentionKind.DENSE
    prefix_lm: bool = False
    """It honours `AttentionBatch.horizons`."""
    softcap: bool = False
    """It honours `AttentionSpec.softcap`."""
    sinks: bool = False
    """It honours `AttentionSpec.sinks`, as a `SinkAttentionBackend`."""
    max_head_size: int | None = None
    max_float32_head_size: Callable[["DeviceFacts"], int | None] = lambda device: None
    """A device's lower limit, if it has one, where the model or its cache is float32."""
    cache_spec: Callable[[ModelSpec, int, KVDType], CacheSpec] = dense_cache
    """A layer's planes. The model that it is given has the dtype that it will run in."""


# Plain torch runs on any device, so any platform may list this backend.
REFERENCE_BACKEND = AttentionBackendSpec(
    name="reference",
    kv_dtypes=DENSE_KV_DTYPES,
    layouts=(Layout.NHD, Layout.HND),
    prefix_lm=True,
    softcap=True,
    sinks=True,
)
REFERENCE_MLA = AttentionBackendSpec(
    name="reference_mla",
    kv_dtypes=LATENT_KV_DTYPES,
    layouts=(Layout.NHD, Layout.HND),
    kind=AttentionKind.MLA,
    cache_spec=latent_cache,
)
REFERENCE_SPARSE_MLA = attrs.evolve(
    REFERENCE_MLA, name="reference_mla_sparse", kind=AttentionKind.SPARSE_MLA
)


@attrs.frozen(kw_only=True)
class LinearBackendSpec:
    """One implementation of the linear ops."""

    name: str
    weight_formats: tuple[WeightFormat, ...] = (WeightFormat.FLOAT, WeightFormat.W8A8)
    widens_floats: bool = False
    """It keeps 16-bit weights as float32."""
    shares_tied_weights: bool = True
    """The embed op can read its packed output head, so that tied weights are stored once.

    That is a float head, or a grouped one with no order or rotation.
    """


@attrs.frozen(kw_only=True)
class DeviceFacts:
    """One device, probed or read from a profile."""

    name: str
    total_memory: int
    free_memory: int | None = None
    """What the device reports. The budget copes with nonsense."""
    free_memory_error: str | None = None
    """Why the device could not report it."""
    memory_bandwidth: int | None = None
    """Bytes a second, as its maker states."""
    cuda_capability: tuple[int, int] | None = None
    """NVIDIA's compute capability. No other vendor's number belongs here."""
    measures_graph_memory: bool = False
    isa: str | None = None
    cores: int = 1
    missing_backends: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    """What each declared attention backend that cannot run on this machine lacks."""


@attrs.frozen(kw_only=True)
class Profile:
    """A device to plan for without having it."""

    name: str
    adapter: str
    device: DeviceFacts


@attrs.frozen(kw_only=True)
class Platform:
    """An adapter's declaration. It holds whether or not the hardware is present."""

    name: str
    backends: tuple[AttentionBackendSpec, ...] = (REFERENCE_BACKEND,)
    """In order of preference."""
    ops: frozenset[str] = frozenset()
    """The names of the ops that it implements. The others come from the reference adapter."""
    experts: bool = False
    """The same as naming `experts` in `ops`. Without it, the reference routes to its linear ops."""
    int8_sums: bool = False
    """The same as naming `int8_sums` in `ops`. Without it, ranks gather an int8 layer's inputs."""
    linear_backends: tuple[LinearBackendSpec, ...] = (LinearBackendSpec(name="native"),)
    """`auto` takes the first, which must be exact."""
    priority: int = 0
    """`device="auto"` takes the usable adapter with the highest."""
    host_memory: bool = False
    """It computes on the CPU, in the machine's own memory."""
    float32_activations: bool = True
    """Buffers between ops are float32, and not the model's dtype."""
    graphs_by_default: bool = False
    mixed_graphs: bool = False
    """It captures steps that hold a prompt too, and not only decode steps."""
    captures_collectives: bool = False
    """Its graphs can hold the exchanges between ranks, so they stay on in tensor parallelism."""
    graph_switches: tuple[str, ...] = ()
    """Environment variables that turn graphs on or off. The first one set wins."""
    overhead: int = 0
    """Bytes that its runtime and scratch space take besides the engine's buffers."""
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    profiles: tuple[Profile, ...] = ()

    @property
    def own_ops(self) -> frozenset[str]:
        flags = {"experts": self.experts, "int8_sums": self.int8_sums}
        return self.ops | {name for name, declared in flags.items() if declared}
