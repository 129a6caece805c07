"""The plan of a draft model or head, whose memory comes out of the target's budget."""

import functools
from collections.abc import Mapping, Sequence

import attrs

from ..cache.groups import group_layers
from ..decision import Decision
from ..dtypes import DType
from ..errors import HexinferError, naming_draft
from ..model.quantization.at_load import METHODS
from ..model.quantization.schemes import UNQUANTIZED
from ..model.spec import ModelSpec
from ..platform.declaration import DeviceFacts, Platform, WeightFormat
from ..speculation.config import MTP, SpeculativeConfig
from ..units import format_bytes
from .budget import Footprint
from .choices import choose_linear_backend
from .footprint import weight_bytes
from .kv_dtype import choose_dtype
from .options import EngineOptions
from .plan import Plan
from .planner import make_plan

_ENDLESS = 1 << 60
# Drafts are for a light load, so a cache needs no more than this, or one whole context.
_MOST_TOKENS = 1 << 18


@attrs.frozen(kw_only=True)
class DraftSpec:
    method: str
    model: ModelSpec
    states_read: int = 0
    """How many of the target's hidden states it reads. With any, it is a head."""
    own_embedding: bool = True
    own_head: bool = True


def make_plan_with_draft(
    draft: DraftSpec,
    model: ModelSpec,
    platform: Platform,
    device: DeviceFacts,
    options: EngineOptions,
    *,
    environment: Mapping[str, str],
    adapter: Decision[str],
    measured: Footprint | None = None,
    rank: int = 0,
    neighbours: int | None = None,
    memories: Sequence[int] = (),
) -> Plan:
    """As `make_plan`. The first rank holds all of the draft."""
    plan_target = functools.partial(
        make_plan,
        model,
        platform,
        device,
        options,
        environment=environment,
        adapter=adapter,
        measured=measured,
        rank=rank,
        neighbours=neighbours,
        memories=memories,
    )
    if (config := options.speculative_config) is None:  # advice tries it with none
        return plan_target()
    if draft.model.states:
        raise HexinferError(
            f"{draft.model.architecture} has recurrent state, which a draft cannot take back. "
            "Choose a draft with attention alone, or the method mtp."
        )
    if draft.states_read and options.pipeline_parallel_size > 1:
        raise HexinferError(
            f"The method {draft.method} reads hidden states that --pipeline-parallel-size puts on "
            "other ranks. Use a draft model, or ngram."
        )
    # One runtime serves both, and has one dtype for its activations.
    floats = platform.float32_activations
    dtype = choose_dtype(options.dtype, model, device, float32_activations=floats).value
    own = _options(draft, config, options, platform, None if floats else dtype)

    @functools.cache
    def draft_at(context: int) -> Plan:
        spec = draft.model
        limits = (context, spec.max_positions, spec.long_rope_after, config.max_model_len)
        sized = attrs.evolve(own, max_model_len=min(filter(None, limits)))
        endless = attrs.evolve(device, total_memory=_ENDLESS, free_memory=None)
        with naming_draft():
            plan = make_plan(spec, platform, endless, sized, environment=environment)
        borrows = options.tensor_parallel_size == 1
        return _with_cache(attrs.evolve(plan, device=device), draft, borrows=borrows)

    plan = plan_target(draft_bytes=lambda context: _bytes(draft_at(context)))
    planned = draft_at(plan.max_model_len)
    decisions = {**plan.decisions, "speculative_config": _decision(draft, planned)}
    return attrs.evolve(plan, draft=planned, decisions=decisions)


def _options(
    draft: DraftSpec,
    config: SpeculativeConfig,
    target: EngineOptions,
    platform: Platform,
    dtype: DType | None,
) -> EngineOptions:
    """Its steps have the target's limits, since a device captures graphs for one set of sizes."""
    quantization = config.quantization
    if draft.method == MTP:
        quantization = target.quantization if target.quantization in METHODS else None
    elif quantization is None and platform.host_memory and draft.model.quantization == UNQUANTIZED:
        # Its precision changes no answer, and a CPU's time goes with the bytes that it reads.
        formats = choose_linear_backend(platform, target).value.weight_formats
        quantization = "w8a8" if WeightFormat.W8A8 in formats else None
    uncaptured = target.tensor_parallel_size > 1 and not platform.captures_collectives
    return EngineOptions(
        load_format=target.load_format,
        dtype=dtype.value if dtype else target.dtype,
        quantization=None if quantization == "none" else quantization,
        linear_backend=target.linear_backend,
        max_num_seqs=target.max_num_seqs,
        max_num_batched_tokens=target.max_num_batched_tokens,
        enable_prefix_caching=target.enable_prefix_caching,
        enforce_eager=target.enforce_eager or uncaptured,
        threads=target.threads,
        seed=target.seed,
    )


def _with_cache(plan: Plan, draft: DraftSpec, *, borrows: bool) -> Plan:
    """Its cache is as large as its weights, within limits. Its windows free nothing."""
    model, context, size = plan.model, plan.max_model_len, plan.block_size
    if borrows and not draft.own_embedding:
        model = attrs.evolve(model, vocab_size=0)
    if borrows and not draft.own_head:
        model = attrs.evolve(model, head=attrs.evolve(model.head, outputs=0))
    linear = choose_linear_backend(plan.platform, plan.options).value
    weights = weight_bytes(model, plan.dtype, plan.quantization, linear)
    tables = draft.states_read + bool(draft.states_read)
    states = tables * plan.limits.tokens * model.hidden_size * plan.activation_dtype.size
    footprint = plan.memory.footprint
    footprint = attrs.evolve(
        footprint,
        weights=weights,
        activations=footprint.activations + states,
        overhead=footprint.overhead - plan.platform.overhead,
    )
    whole = [None] * len(plan.cache_specs)
    groups = group_layers(
        plan.cache_specs, whole, block_size=size, context=context, step=plan.limits.tokens
    )
    most = min(plan.limits.sequences * context, _MOST_TOKENS)
    blocks = -(-max(context, min(weights // plan.kv_bytes_per_token, most)) // size)
    memory = attrs.evolve(
        plan.memory, footprint=footprint, blocks=blocks, kv_cache=blocks * groups.block_bytes
    )
    return attrs.evolve(plan, cache_groups=groups, memory=memory)


def _bytes(plan: Plan) -> int:
    return plan.memory.footprint.total + plan.memory.kv_cache


def _decision(draft: DraftSpec, plan: Plan) -> Decision[str]:
    precision = plan.dtype.value if plan.quantization == UNQUANTIZED else plan.quantization.name
    return Decision(
        draft.method,
        f"{draft.model.architecture} in {precision}: {format_bytes(plan.memory.footprint.weights)} "
        f"of weights, and a cache of {plan.kv_tokens:,} tokens",
    )
