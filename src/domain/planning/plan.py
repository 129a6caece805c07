"""Every decision for one model on one device, made before any weight is read."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import attrs

from ..cache.groups import CacheGroups, group_layers
from ..cache.spec import CacheSpec
from ..cache.state_slots import with_state
from ..decision import Decision
from ..dtypes import DType, KVDType, Layout
from ..errors import HexinferError
from ..model.quantization.schemes import Quantization
from ..model.spec import ModelSpec
from ..platform.declaration import DeviceFacts, Platform
from .budget import Budget, CacheDemand, Footprint, share_memory
from .choices import (
    borrowed_ops,
    check_weight_formats,
    choose_attention,
    choose_graphs,
    choose_linear_backend,
    choose_quantization,
    choose_sequences,
)
from .footprint import StepLimits, estimate_footprint, weight_bytes
from .kv_dtype import choose_dtype, choose_kv_dtype
from .kv_layout import choose_layout
from .lora import lora_bytes, with_lora_op
from .options import EngineOptions
from .sharding import Sharding, choose_sharding, share_of_host
from .vision import choose_images, vision_weight_bytes, vision_working_bytes

MEMORY_TERMS = ("weights", "activations", "overhead", "graphs", "draft")

# Beside its windows, a sequence is sure of room for a chunk of this many tokens.
_ASSURED_CHUNK = 1024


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
        return self.sharding.rank

    @property
    def ranks(self) -> int:
        return self.sharding.size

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


def make_plan(
    model: ModelSpec,
    platform: Platform,
    device: DeviceFacts,
    options: EngineOptions,
    *,
    environment: Mapping[str, str] | None = None,
    adapter: Decision[str] | None = None,
    measured: Footprint | None = None,
    rank: int = 0,
    neighbours: int | None = None,
    draft_bytes: Callable[[int], int] = lambda context: 0,
) -> Plan:
    """Decides everything, or refuses. After loading it is called again with `measured`.

    `neighbours` counts the ranks on this machine, and is by default all of them.
    """
    environment, size = environment or {}, options.tensor_parallel_size
    if options.enable_prompt_embeds and model.tables:
        raise HexinferError(
            f"{model.architecture} has per-layer embeddings, which prompt embeddings do not bring. "
            "Run without --enable-prompt-embeds."
        )
    model = with_lora_op(model, options)
    if platform.host_memory:
        device = share_of_host(device, (neighbours or size) * options.data_parallel_size)
    dtype = choose_dtype(
        options.dtype, model, device, float32_activations=platform.float32_activations
    )
    quantization = choose_quantization(model, options)
    model, images = choose_images(model, platform, device, options, dtype.value)
    sharding = choose_sharding(
        model,
        platform,
        quantization.value,
        size,
        rank,
        whole_experts=options.enable_expert_parallel,
    )
    whole_model, model = model, sharding.value.part_of(model)
    kv_dtype = choose_kv_dtype(options.kv_cache_dtype, model, dtype.value, device)
    backend = choose_attention(model, platform, device, options, dtype.value, kv_dtype.value)
    layout = choose_layout(
        backend.value,
        options.kv_cache_layout,
        environment,
        connector_prefers=Layout.HND if options.kv_role else None,
    )
    linear = choose_linear_backend(platform, options)
    check_weight_formats(linear.value, quantization.value)
    graphs = choose_graphs(platform, options, environment)
    running = attrs.evolve(model, dtype=dtype.value)
    cache_specs = tuple(
        backend.value.cache_spec(running, layer, kv_dtype.value)
        for layer in range(len(model.attention))
    )
    tokens = options.max_num_batched_tokens or platform.max_num_batched_tokens
    limits = StepLimits(
        tokens=tokens, sequences=min(options.max_num_seqs or platform.max_num_seqs, tokens)
    )
    demand = _demand(model, options, cache_specs, limits)
    activation_dtype = DType.FLOAT32 if platform.float32_activations else dtype.value
    count_graphs = graphs.value and device.measures_graph_memory
    # A rank holds the same rows of the embedding table as of the head.
    held = attrs.evolve(model, vocab_size=model.head.outputs) if size > 1 else model
    weights = weight_bytes(held, dtype.value, quantization.value, linear.value)
    extra = sum(sharding.value.exchange_bytes(whole_model, limits, activation_dtype))
    loras = lora_bytes(
        whole_model, sharding.value, options, limits, (dtype.value, activation_dtype)
    )
    weights, extra = weights + loras.weights, extra + loras.activations
    if model.vision:
        weights += vision_weight_bytes(model.vision, dtype.value, quantization.value, linear.value)
        extra += vision_working_bytes(model, platform, options, limits, activation_dtype)
    if options.enable_prompt_embeds or model.vision:
        extra += limits.tokens * model.hidden_size * DType.FLOAT32.size
    if demand.groups.has_windows:
        extra += demand.groups.block_bytes  # the blank block

    def footprint_at(context: int) -> Footprint:
        footprint = measured or estimate_footprint(
            model,
            platform,
            limits,
            weights=weights,
            activation_dtype=activation_dtype,
            context=context,
            cache=demand.groups,
            count_graphs=count_graphs,
        )
        if not measured:
            footprint = attrs.evolve(footprint, activations=footprint.activations + extra)
        graph_bytes = footprint.graphs if count_graphs else 0
        return attrs.evolve(footprint, graphs=graph_bytes, draft=draft_bytes(context))

    memory = share_memory(device, footprint_at, demand, host_memory=platform.host_memory)
    return Plan(
        model=model,
        whole_model=whole_model,
        sharding=sharding.value,
        platform=platform,
        options=options,
        device=device,
        dtype=dtype.value,
        activation_dtype=activation_dtype,
        quantization=quantization.value,
        kv_cache_dtype=kv_dtype.value,
        kv_cache_layout=layout.value,
        attention_backend=backend.value.name,
        linear_backend=linear.value.name,
        graphs=graphs.value,
        threads=options.threads or device.cores,
        limits=limits,
        cache_specs=cache_specs,
        cache_groups=demand.groups,
        memory=memory,
        decisions={
            "adapter": adapter or Decision(platform.name, "as requested"),
            "reference_ops": borrowed_ops(platform, model, backend.value),
            "dtype": dtype.named(dtype.value.value),
            "quantization": quantization.named(quantization.value.name),
            "linear_backend": linear.named(linear.value.name),
            "kv_cache_dtype": kv_dtype.named(kv_dtype.value.value),
            "attention_backend": backend.named(backend.value.name),
            "kv_cache_layout": layout.named(layout.value.value),
            **images,
            **_grown_block(demand.groups, options),
            "graphs": graphs.named("on" if graphs.value else "off"),
            **({"tensor_parallel_size": sharding.named(str(size))} if size > 1 else {}),
        },
    )


def _grown_block(groups: CacheGroups, options: EngineOptions) -> dict[str, Decision[str]]:
    if groups.block_size == options.block_size:
        return {}
    reason = f"blocks of {options.block_size} tokens would hold the state with too much padding"
    return {"block_size": Decision(str(groups.block_size), reason)}


def _demand(
    model: ModelSpec, options: EngineOptions, specs: tuple[CacheSpec, ...], limits: StepLimits
) -> CacheDemand:
    if (options.max_model_len or 0) > model.max_positions:
        raise HexinferError(
            f"max_model_len is {options.max_model_len}, and the model was made for "
            f"{model.max_positions} positions. Run with --max-model-len {model.max_positions}."
        )
    # A bidirectional range runs in one step, and may fill it.
    bidirectional = model.prefix_lm or options.enable_prompt_embeds

    def groups_of(block_size: int) -> CacheGroups:
        return group_layers(
            specs,
            [layer.window for layer in model.attention],
            block_size=block_size,
            context=options.max_model_len or model.max_positions,
            step=limits.tokens if bidirectional else min(limits.tokens, _ASSURED_CHUNK),
            interleaved=bool(model.states),
        )

    if model.states:
        groups = with_state(model.states, options.block_size, groups_of)
        # A prefill engine keeps the state from before the prompt's last token as well.
        groups = attrs.evolve(groups, least_slots=1 + (options.kv_role == "prefill"))
    else:
        groups = groups_of(options.block_size)
    return CacheDemand(
        groups=groups,
        max_num_seqs=limits.sequences,
        model_positions=model.max_positions,
        max_model_len=options.max_model_len,
        utilization=options.gpu_memory_utilization,
        cache_bytes=options.kv_cache_memory_bytes,
    )
