"""What to change when a model does not fit. A change is offered only once it has been planned."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import attrs

from ..errors import HexinferError
from .budget import Cure, DoesNotFitError, as_flags
from .decode_speed import assumed_bandwidth, format_limit
from .options import EngineOptions
from .plan import Plan

Planner = Callable[[EngineOptions], Plan]

# From the least loss to the most.
_QUANTIZATIONS = ("w8a8", "w4a8")
# One of each size will do.
_KV_DTYPES = (("fp8", "int8_per_token_head"), ("turboquant_4bit_nc",))
_RANKS = (2, 4, 8, 16, 32)
_MEMORY_FLAGS = ("gpu_memory_utilization", "kv_cache_memory_bytes")
_STEP_FLAGS = ("max_num_batched_tokens", "max_num_seqs")
# A shorter context is offered only if nothing else fits.
_USEFUL_CONTEXT = 1024


class Change(NamedTuple):
    settings: Cure
    plan: Plan


def plan_or_advise(planner: Planner, options: EngineOptions) -> Plan:
    try:
        return planner(options)
    except DoesNotFitError as refusal:
        raise _with_advice(refusal, planner, options) from None


def _with_advice(
    refusal: DoesNotFitError, planner: Planner, options: EngineOptions
) -> HexinferError:
    changes = changes_that_fit(refusal, planner, options)
    if not changes:
        return DoesNotFitError(refusal.finding)
    rows = [(as_flags(change.settings), *_outcome(change.plan)) for change in changes]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    speeds = f"Speeds are one sequence's limit {assumed_bandwidth(changes[0].plan)}."
    return HexinferError("\n".join((refusal.finding, "Each of these fits:", *lines, speeds)))


def changes_that_fit(
    refusal: DoesNotFitError, planner: Planner, options: EngineOptions
) -> list[Change]:
    """Those that leave the model's numbers alone come first."""
    trials = _Trials(planner, options)
    dropped = (
        {name: None for name in names if getattr(options, name)}
        for names in (_MEMORY_FLAGS, _STEP_FLAGS, ("speculative_config",))
    )
    changes = [*trials.each([*refusal.cures, *filter(None, dropped)]), *trials.on_more_ranks({})]
    if options.dtype == "float32":
        changes += trials.shortened({"dtype": "auto"})
    plain = trials.shortened({})
    longest = max((change.plan.max_model_len for change in plain), default=0)
    for dtypes in _KV_DTYPES:
        found = (change for each in dtypes for change in trials.shortened({"kv_cache_dtype": each}))
        if (change := next(found, None)) and change.plan.max_model_len > longest:
            changes.append(change)
    for method in _QUANTIZATIONS if options.quantization is None else _QUANTIZATIONS[1:]:
        if method != options.quantization:
            smaller = {"quantization": method}
            fitting = trials.shortened(smaller) or trials.on_more_ranks(smaller)
            changes += (change for change in fitting if change.plan.max_model_len >= longest)
    useful = min(_USEFUL_CONTEXT, options.max_model_len or _USEFUL_CONTEXT)
    return [change for change in changes if change.plan.max_model_len >= useful] or changes


@attrs.frozen
class _Trials:
    planner: Planner
    options: EngineOptions

    def each(self, candidates: Iterable[Cure]) -> Iterator[Change]:
        for settings in candidates:
            if isinstance(plan := self._plan(settings), Plan) and _is_free(plan):
                yield Change(settings, plan)

    def shortened(self, settings: Cure) -> list[Change]:
        """As it is, or else with the cure of its own refusal that keeps the most context."""
        if isinstance(plan := self._plan(settings), Plan):
            return [Change(settings, plan)] if _is_free(plan) else []
        cures = plan.cures if isinstance(plan, DoesNotFitError) else ()
        found = self.each({**settings, **cure} for cure in cures)
        return heapq.nlargest(1, found, key=lambda change: change.plan.max_model_len)

    def on_more_ranks(self, settings: Cure) -> list[Change]:
        """The fewest that fit. On a CPU, more ranks bring no more memory."""
        sizes = (size for size in _RANKS if size > self.options.tensor_parallel_size)
        found = next(self.each({**settings, "tensor_parallel_size": size} for size in sizes), None)
        return [found] if found and not found.plan.platform.host_memory else []

    def _plan(self, settings: Cure) -> Plan | HexinferError:
        try:
            given = attrs.asdict(self.options, recurse=False)
            return self.planner(EngineOptions.from_keywords({**given, **settings}))
        except HexinferError as error:
            return error


def _is_free(plan: Plan) -> bool:
    """A CPU's plan may promise memory that others hold. Advice does not."""
    one_context = plan.cache_groups.blocks_for(plan.max_model_len) * plan.cache_groups.block_bytes
    free = plan.device.free_memory or plan.device.total_memory
    return plan.memory.footprint.total + one_context <= free


def _outcome(plan: Plan) -> Sequence[str]:
    ranks = plan.options.world_size
    several = ranks > 1 and not plan.platform.host_memory
    return (
        f"context {plan.max_model_len:,}",
        format_limit(plan),
        f"on {ranks} such devices" if several else "",
    )
