"""How a device's memory is shared out: the KV cache gets what the other terms leave."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence

import attrs

from ..cache.groups import CacheGroups
from ..cache.resume import WAYPOINT_SPACING
from ..decision import Decision
from ..errors import HexinferError
from ..platform.declaration import DeviceFacts
from ..units import format_bytes

_DEVICE_UTILIZATION = 0.92
_HOST_UTILIZATION = 0.5
_HOST_UTILIZATION_LIMIT = 0.9
# A host's default grows if the weights leave no room for this many tokens.
_USEFUL_CONTEXT = 4096
_SHORTEST_CONTEXT = 2
# Beside those at its messages' ends, for each sequence: snapshots of its answer, and drafts.
_SPARE_SLOTS = 16


Cure = Mapping[str, object]
"""Engine options. None takes away one that was given."""


class DoesNotFitError(HexinferError):
    """Each of the `cures` fits the same budget. `advice` finds those that change the model."""

    def __init__(self, finding: str, cures: Sequence[Cure] = ()) -> None:
        super().__init__(finding, cures)
        self.finding, self.cures = finding, cures

    def __str__(self) -> str:
        if self.cures:
            return f"{self.finding} Run with {' or '.join(map(as_flags, self.cures))}."
        return f"{self.finding} Free some memory, or use a smaller or quantised model."


def as_flags(cure: Cure) -> str:
    named = ((f"--{name.replace('_', '-')}", value) for name, value in cure.items())
    return " ".join(f"without {flag}" if v is None else f"{flag} {v}" for flag, v in named)


def _not_negative(count: int) -> int:
    return max(0, count)


@attrs.frozen(kw_only=True)
class Footprint:
    """The bytes that everything but the cache takes, from this process's own allocations."""

    weights: int = attrs.field(converter=_not_negative)
    activations: int = attrs.field(converter=_not_negative)
    overhead: int = attrs.field(default=0, converter=_not_negative)
    graphs: int = attrs.field(default=0, converter=_not_negative)
    draft: int = attrs.field(default=0, converter=_not_negative)
    """All that a draft model or head takes, with its own cache."""
    measured: frozenset[str] = frozenset()
    """The terms that were measured. The others are estimates."""

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.overhead + self.graphs + self.draft


@attrs.frozen(kw_only=True)
class CacheDemand:
    """What the cache must hold, and the user's settings for it."""

    groups: CacheGroups
    max_num_seqs: int
    model_positions: int
    max_model_len: int | None = None
    utilization: float | None = None
    cache_bytes: int | None = None

    @property
    def block_size(self) -> int:
        return self.groups.block_size

    @property
    def block_bytes(self) -> int:
        return self.groups.block_bytes

    @property
    def context(self) -> int:
        return self.max_model_len or self.model_positions

    @property
    def context_blocks(self) -> int:
        return self.groups.blocks_for(self.context)

    @property
    def useful_blocks(self) -> int:
        """Those that a full batch can fill. Passed windows and snapshots serve the prefix cache."""
        paged = len(self.groups.groups) * -(-self.context // self.block_size)
        slots = _SPARE_SLOTS + self.context // WAYPOINT_SPACING
        return self.max_num_seqs * (paged + slots * self.groups.slot_blocks)


@attrs.frozen(kw_only=True)
class Budget:
    total: int
    requested: Decision[int]
    footprint: Footprint
    kv_cache: int
    blocks: int
    max_model_len: Decision[int]


def estimate_graph_pool(costs: Sequence[int], graphs: int) -> int:
    """The bytes for `graphs` graphs, given what each of the first few added to their one pool.

    They are captured largest first and the rest reuse that memory, so each of the rest costs
    only what the last one measured did.
    """
    known = [max(0, cost) for cost in costs[:graphs]]
    return sum(known) + known[-1] * (graphs - len(known)) if known else 0


def default_utilization(*, host_memory: bool) -> float:
    return _HOST_UTILIZATION if host_memory else _DEVICE_UTILIZATION


def host_memory_total(ram: int, cgroup_limits: Sequence[int]) -> int:
    return min([ram, *(limit for limit in cgroup_limits if limit > 0)])


def share_memory(
    device: DeviceFacts,
    footprint_at: Callable[[int], Footprint],
    demand: CacheDemand,
    *,
    host_memory: bool,
) -> Budget:
    """`footprint_at` takes a context length, because the rope and block tables grow with it."""
    free, warnings = _usable_free_memory(device)
    share = _Share(device, host_memory, free, footprint_at, demand)
    context = Decision(
        demand.context, "as requested" if demand.max_model_len else "the model's own limit"
    )
    if share.overdrawn:
        raise _refusal(share, _overdrawn(share))
    if not share.fits:
        longest = share.longest_context()
        if demand.max_model_len or not longest:
            raise _refusal(share, _short(share, longest), longest)
        cut = f"The context is cut from {demand.context} to {longest} tokens to fit the cache."
        context = Decision(longest, "what the cache holds", (cut,))
        share = share.given(max_model_len=longest)
    if share.used > free:
        warnings += (
            f"Only {format_bytes(free)} of the {format_bytes(share.used)} planned is free.",
        )
    return Budget(
        total=device.total_memory,
        requested=attrs.evolve(share.requested, warnings=warnings + share.requested.warnings),
        footprint=share.footprint,
        kv_cache=share.blocks * demand.block_bytes,
        blocks=share.blocks,
        max_model_len=context,
    )


@attrs.frozen
class _Share:
    """The arithmetic for one set of flags. A refusal tries each cure here before it names it."""

    device: DeviceFacts
    host_memory: bool
    free: int
    footprint_at: Callable[[int], Footprint]
    demand: CacheDemand

    def given(self, **settings: float) -> "_Share":
        demand = attrs.evolve(self.demand, **settings)  # type: ignore[arg-type]
        return attrs.evolve(self, demand=demand)

    @functools.cached_property
    def footprint(self) -> Footprint:
        return self.footprint_at(self.demand.context)

    @property
    def ceiling(self) -> int:
        # A host's cache pages are touched only when used, so it may be promised more than is free.
        return self.device.total_memory if self.host_memory else self.free

    @property
    def one_context(self) -> int:
        return self.demand.context_blocks * self.demand.block_bytes

    @functools.cached_property
    def requested(self) -> Decision[int]:
        demand, total, rest = self.demand, self.device.total_memory, self.footprint.total
        if demand.cache_bytes is not None:
            return Decision(rest + demand.cache_bytes, "set by --kv-cache-memory-bytes")
        if demand.utilization is not None:
            return Decision(int(total * demand.utilization), f"{demand.utilization:g} as requested")
        default = default_utilization(host_memory=self.host_memory)
        request = Decision(int(total * default), f"{default:g} of the total, the default")
        useful = demand.groups.blocks_for(min(demand.context, _USEFUL_CONTEXT)) * demand.block_bytes
        if self.host_memory and rest + useful > request.value:
            grown = min(rest + self.one_context, int(total * _HOST_UTILIZATION_LIMIT))
            note = f"The model needs more than {default:g} of memory, so the budget has grown."
            request = Decision(grown, "grown for the model", (note,))
        if request.value <= self.free:
            return request
        # A busy host is the usual case, and worth a note only where the cache pays for it.
        harmless = self.host_memory and rest + demand.max_num_seqs * self.one_context <= self.free
        note = f"The budget shrinks to the {format_bytes(self.free)} that is free."
        return Decision(self.free, "what is free", () if harmless else (note,))

    @property
    def available(self) -> int:
        return max(0, self.requested.value - self.footprint.total)

    @property
    def blocks(self) -> int:
        return min(self.available // self.demand.block_bytes, self.demand.useful_blocks)

    @property
    def used(self) -> int:
        return self.footprint.total + self.blocks * self.demand.block_bytes

    @property
    def overdrawn(self) -> bool:
        beyond_the_device = self.requested.value > self.device.total_memory
        return self.blocks > 0 and (self.used > self.ceiling or beyond_the_device)

    @property
    def fits(self) -> bool:
        return self.blocks >= self.demand.context_blocks and not self.overdrawn

    def longest_context(self) -> int:
        """In whole blocks and below the one asked for, or 0."""
        size = self.demand.block_size
        contexts = range(max(size, _SHORTEST_CONTEXT), self.demand.context, size)
        fitting = bisect.bisect(
            contexts, False, key=lambda context: not self.given(max_model_len=context).fits
        )
        return contexts[fitting - 1] if fitting else 0

    @property
    def starts(self) -> bool:
        if self.fits or self.overdrawn or self.demand.max_model_len:
            return self.fits
        return self.longest_context() > 0


def usable_memory(device: DeviceFacts, utilization: float | None) -> int:
    """What a model with no cache may take."""
    share = int(device.total_memory * (utilization or _DEVICE_UTILIZATION))
    return min(share, _usable_free_memory(device)[0])


def _usable_free_memory(device: DeviceFacts) -> tuple[int, tuple[str, ...]]:
    free, total = device.free_memory, device.total_memory
    if device.free_memory_error is not None:
        problem = f"failed ({device.free_memory_error})"
    elif free is not None and not 0 < free <= total:
        problem = f"says {format_bytes(free)} of {format_bytes(total)}"
    else:
        return free or total, ()
    return total, (f"The free-memory query on {device.name} {problem}; budgeting from the total.",)


def _short(share: _Share, longest: int) -> str:
    state = share.demand.groups.slot_blocks * share.demand.block_bytes
    cache = f"KV cache with {format_bytes(state)} of state" if state else "KV cache"
    if not longest:
        return (
            f"The budget of {format_bytes(share.requested.value)} on {share.device.name} leaves no "
            f"room for a {cache} after {_terms(share)}."
        )
    return (
        f"A context of {share.demand.context} tokens needs {format_bytes(share.one_context)} of "
        f"{cache}, and the budget on {share.device.name} leaves {format_bytes(share.available)} "
        f"after {_terms(share)}. The longest context that fits is {longest}."
    )


def _overdrawn(share: _Share) -> str:
    return (
        f"The budget comes to {format_bytes(share.requested.value)} with {_terms(share)}, and "
        f"{share.device.name} has {format_bytes(share.ceiling)} to give."
    )


def _terms(share: _Share) -> str:
    weights, draft = share.footprint.weights, share.footprint.draft
    rest = share.footprint.total - weights - draft
    drafting = f", {format_bytes(draft)} for the draft" if draft else ""
    return (
        f"{format_bytes(weights)} of weights{drafting} and {format_bytes(rest)} of working memory"
    )


def _refusal(share: _Share, finding: str, longest: int = 0) -> DoesNotFitError:
    """A host may be promised more memory than is free, but no cure asks for it."""
    cures: list[Cure] = [{"max_model_len": longest}] if longest else []
    total, rest = share.device.total_memory, share.footprint.total
    percent, cache = 100 * share.free // total, share.free - rest
    if not share.overdrawn:  # then ask for one context, and not for all that there is
        percent = min(percent, 100 * (rest + share.one_context) // total + 1)
        cache = min(cache, share.one_context)
    else:  # leave a fiftieth, as the measured terms may pass their estimates
        percent, cache = percent - 2, cache - total // 50
    if not share.host_memory and percent > 0 and share.given(utilization=percent / 100).starts:
        cures.append({"gpu_memory_utilization": percent / 100})
    if cache > 0 and share.given(cache_bytes=cache).starts:
        cures.append({"kv_cache_memory_bytes": cache})
    return DoesNotFitError(finding, cures or _shorter_with_all_memory(share))


def _shorter_with_all_memory(share: _Share) -> list[Cure]:
    """Halves the context until it fits all the memory that is free."""
    context = share.demand.context
    while (context := context // 2) >= _SHORTEST_CONTEXT:
        cache = share.given(max_model_len=context).one_context
        shorter = share.given(max_model_len=context, cache_bytes=cache)
        if shorter.fits and shorter.used <= share.free:
            return [{"max_model_len": context, "kv_cache_memory_bytes": cache}]
    return []
