"""Making a plan: each policy in its turn, and then the budget."""

import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from ..cache.groups import CacheGroups, group_layers
from ..cache.spec import CacheSpec
from ..cache.stage_groups import stage_groups
from ..cache.state_slots import with_state
from ..decision import Decision
from ..dtypes import DType, Layout
from ..errors import HexinferError
from ..model.quantization.schemes import Quantization
from ..model.spec import ModelSpec
from ..platform.declaration import DeviceFacts, LinearBackendSpec, Platform
from .budget import CacheDemand, Footprint, share_memory
from .choices import (
    borrowed_ops,
    check_context,
    check_weight_formats,
    choose_attention,
    choose_graphs,
    choose_linear_backend,
    choose_quantization,
    step_tokens,
)
from .footprint import StepLimits, estimate_footprint, linear_bytes, weight_bytes
from .kv_dtype import choose_dtype, choose_kv_dtype
from .kv_layout import choose_layout
from .lora import lora_bytes, with_lora_op
from .options import EngineOptions
from .plan import Plan
from .sharding import choose_sharding, share_of_host
from .stages import Stage, StageBytes, choose_stage, memory_to_deal
from .vision import choose_images, vision_weight_bytes, vision_working_bytes

# Beside its windows, a sequence is sure of room for a chunk of this many tokens.
_ASSURED_CHUNK = 1024
# Each rank deals the layers out by itself. All must make the same cuts, whatever their backends.
_ANY_LINEAR = LinearBackendSpec(name="any")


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
    memories: Sequence[int] = (),
    draft_bytes: Callable[[int], int] = lambda context: 0,
) -> Plan:
    """Decides everything, or refuses. After loading it is called again with `measured`.

    `neighbours` counts the ranks on this machine, and is by default all of them. `memories` has
    each rank's `memory_to_deal`, and by default they are equal.
    """
    environment, size = environment or {}, options.tensor_parallel_size
    if options.enable_prompt_embeds and model.tables:
        raise HexinferError(
            f"{model.architecture} has per-layer embeddings, which prompt embeddings do not bring. "
            "Run without --enable-prompt-embeds."
        )
    number, rank = divmod(rank, size)
    model = with_lora_op(model, options)
    neighbours = neighbours or options.world_size
    memories = (
        memories or [memory_to_deal(platform, device, options, neighbours)] * options.world_size
    )
    if platform.host_memory:
        device = share_of_host(device, neighbours * options.data_parallel_size)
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
    tokens = step_tokens(options, platform)
    limits = StepLimits(
        tokens=tokens, sequences=min(options.max_num_seqs or platform.max_num_seqs, tokens)
    )
    demand = _demand(model, options, cache_specs, limits)
    activation_dtype = DType.FLOAT32 if platform.float32_activations else dtype.value
    count_graphs = graphs.value and device.measures_graph_memory
    weigh = functools.partial(_held_bytes, dtype.value, quantization.value)

    def weigh_stage(each: Stage) -> StageBytes:
        part = sharding.value.part_of(each.part_of(whole_model))
        layers = (*part.linears, part.head)
        read = sum(linear_bytes(layer, dtype.value, quantization.value) for layer in layers)
        return StageBytes(weigh(_ANY_LINEAR, part, each), read)

    stage = choose_stage(whole_model, memories, size, number, weigh_stage)
    own = stage.value.part_of(whole_model)
    if (stages := stage.value.count) > 1:
        model, cache_specs = sharding.value.part_of(own), stage.value.own("attention", cache_specs)
        groups = stage_groups(demand.groups, stage.value.start.attention, cache_specs, model.states)
        demand = attrs.evolve(demand, groups=groups)
    extra = sum(sharding.value.exchange_bytes(whole_model, limits, activation_dtype))
    loras = lora_bytes(own, sharding.value, options, limits, (dtype.value, activation_dtype))
    weights = weigh(linear.value, model, stage.value) + loras.weights
    extra += loras.activations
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
        stage=stage.value,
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
            **({"pipeline_parallel_size": stage.named(str(stages))} if stages > 1 else {}),
        },
    )


def _held_bytes(
    dtype: DType,
    quantization: Quantization,
    linear: LinearBackendSpec,
    held: ModelSpec,
    stage: Stage,
) -> int:
    """The weights of one rank's part of the model."""
    formats = (dtype, quantization, linear)
    # A rank holds the same rows of the embedding table as of the head.
    held = attrs.evolve(held, vocab_size=held.head.outputs)
    vision = None if stage.number else held.vision
    return weight_bytes(held, *formats) + (vision_weight_bytes(vision, *formats) if vision else 0)


def _grown_block(groups: CacheGroups, options: EngineOptions) -> dict[str, Decision[str]]:
    if groups.block_size == options.block_size:
        return {}
    reason = f"blocks of {options.block_size} tokens would hold the state with too much padding"
    return {"block_size": Decision(str(groups.block_size), reason)}


def _demand(
    model: ModelSpec, options: EngineOptions, specs: tuple[CacheSpec, ...], limits: StepLimits
) -> CacheDemand:
    check_context(model, options)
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
