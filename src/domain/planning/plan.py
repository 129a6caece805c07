"""Every decision for one model on one device, made before any weight is read."""

from collections.abc import Mapping
from typing import NamedTuple

import attrs

from ..cache.groups import CacheGroups
from ..cache.spec import CacheSpec
from ..decision import Decision
from ..dtypes import DType, KVDType, Layout
from ..model.quantization.schemes import Quantization
from ..model.spec import ModelSpec
from ..platform.declaration import DeviceFacts, Platform
from .budget import Budget
from .choices import choose_sequences
from .footprint import StepLimits
from .options import EngineOptions
from .sharding import Sharding
from .stages import Stage

MEMORY_TERMS = ("weights", "activations", "overhead", "graphs", "draft")


class KindShare(NamedTuple):
    """What the layers with one window, or with none, take of the cache."""

    window: int | None
    layers: int
    bytes_per_token: int
    bytes_per_sequence: int
    """At full length."""


@attrs.frozen(kw_only=True)
class Plan:
    """The engine starts from this. `decisions` has the reason for each choice."""

    model: ModelSpec = attrs.field(repr=False)
    """One rank's part of `whole_model`. The cache and the budget are one rank's too."""
    whole_model: ModelSpec = attrs.field(repr=False)
    sharding: Sharding = attrs.field(repr=False)
    stage: Stage = attrs.field(factory=Stage, repr=False)
    platform: Platform = attrs.field(repr=False)
    options: EngineOptions = attrs.field(repr=False)
    device: DeviceFacts
    dtype: DType
    activation_dtype: DType
    quantization: Quantization
    kv_cache_dtype: KVDType
    kv_cache_layout: Layout
    attention_backend: str
    linear_backend: str
    graphs: bool
    threads: int
    limits: StepLimits
    cache_specs: tuple[CacheSpec, ...] = attrs.field(repr=False)
    cache_groups: CacheGroups = attrs.field(repr=False)
    memory: Budget
    decisions: Mapping[str, Decision[str]] = attrs.field(repr=False)
    draft: "Plan | None" = attrs.field(default=None, repr=False)
    """That of a draft model or head."""

    @property
    def rank(self) -> int:
        """Among the `ranks` that split its stage's layers."""
        return self.sharding.rank

    @property
    def ranks(self) -> int:
        return self.sharding.size

    @property
    def leads(self) -> bool:
        """Whether it is the rank that schedules and samples."""
        return not (self.rank or self.stage.number)

    @property
    def block_size(self) -> int:
        return self.cache_groups.block_size

    @property
    def max_num_seqs(self) -> Decision[int]:
        """Those that may run at once. `limits` sizes the buffers, and may allow for more."""
        return choose_sequences(
            self.options, self.limits, self.cache_groups, self.memory.blocks, self.max_model_len
        )

    @property
    def state_bytes(self) -> int:
        """What a sequence's recurrent state takes of the cache, as does each snapshot."""
        return self.cache_groups.slot_blocks * self.cache_groups.block_bytes

    @property
    def max_model_len(self) -> int:
        return self.memory.max_model_len.value

    @property
    def long_rope_after(self) -> int | None:
        """The model's, if the context reaches past it."""
        after = self.model.long_rope_after
        return after if after and after < self.max_model_len else None

    @property
    def kv_bytes_per_token(self) -> int:
        """Of a token that no window has passed."""
        return sum(spec.bytes_per_token for spec in self.cache_specs)

    @property
    def kv_tokens(self) -> int:
        blocks = self.memory.blocks
        return blocks and self.cache_groups.tokens_in(blocks, self.max_model_len)

    @property
    def full_sequences(self) -> int:
        blocks = self.memory.blocks
        return blocks and blocks // self.cache_groups.blocks_for(self.max_model_len)

    @property
    def kv_kinds(self) -> list[KindShare]:
        cache, context = self.cache_groups, self.max_model_len
        return [
            KindShare(
                kind.window,
                kind.layers,
                kind.bytes_per_token,
                len(kind.groups) * cache.entries(kind, context) * cache.block_bytes,
            )
            for kind in cache.kinds
        ]

    @property
    def mixed_buckets(self) -> tuple[tuple[int, int], ...]:
        return self.limits.mixed_buckets if self.graphs and self.platform.mixed_graphs else ()

    @property
    def counts_graph_memory(self) -> bool:
        return self.graphs and self.device.measures_graph_memory

    @property
    def notes(self) -> tuple[str, ...]:
        made = (*self.decisions.values(), self.memory.requested, self.memory.max_model_len)
        made += (self.max_num_seqs,)
        return tuple(warning for decision in made for warning in decision.warnings)

    def as_json(self) -> dict[str, object]:
        memory, footprint = self.memory, self.memory.footprint
        return {
            "version": 1,
            "architecture": self.model.architecture,
            "device": self.device.name,
            **{name: decision.value for name, decision in self.decisions.items()},
            "graphs": self.graphs,
            "tensor_parallel_size": self.ranks,
            "pipeline_parallel_size": self.stage.count,
            "block_size": self.block_size,
            "max_model_len": self.max_model_len,
            "max_num_seqs": self.max_num_seqs.value,
            "max_num_batched_tokens": self.limits.tokens,
            "kv_bytes_per_token": self.kv_bytes_per_token,
            "kv_kinds": [kind._asdict() for kind in self.kv_kinds],
            "state_bytes_per_sequence": self.state_bytes,
            "kv_tokens": self.kv_tokens,
            "full_sequences": self.full_sequences,
            "memory": {
                "total": memory.total,
                "requested": memory.requested.value,
                **{term: getattr(footprint, term) for term in MEMORY_TERMS},
                "kv_cache": memory.kv_cache,
            },
            "measured": sorted(footprint.measured),
            "reasons": {
                **{name: decision.reason for name, decision in self.decisions.items()},
                "requested": memory.requested.reason,
                "max_model_len": memory.max_model_len.reason,
                "max_num_seqs": self.max_num_seqs.reason,
            },
            "notes": list(self.notes),
        }
