"""How a device's memory is shared out: the KV cache gets what the other terms leave."""

import math
from collections.abc import Sequence

import attrs

from .decision import Decision
from .errors import HexinferError
from .platform import DeviceFacts
from .units import format_bytes

_DEVICE_UTILIZATION = 0.92
_HOST_UTILIZATION = 0.5
_HOST_UTILIZATION_LIMIT = 0.9


def _not_negative(count: int) -> int:
    return max(0, count)


@attrs.frozen(kw_only=True)
class Footprint:
    """The bytes that everything but the cache takes, from this process's own allocations."""

    weights: int = attrs.field(converter=_not_negative)
    activations: int = attrs.field(converter=_not_negative)
    overhead: int = attrs.field(default=0, converter=_not_negative)
    graphs: int = attrs.field(default=0, converter=_not_negative)
    measured: frozenset[str] = frozenset()
    """The terms that were measured. The others are estimates."""

    @property
    def total(self) -> int:
        return self.weights + self.activations + self.overhead + self.graphs


@attrs.frozen(kw_only=True)
class CacheDemand:
    """What the cache must hold, and the user's settings for it."""

    bytes_per_token: int
    block_size: int
    max_num_seqs: int
    model_positions: int
    max_model_len: int | None = None
    utilization: float | None = None
    cache_bytes: int | None = None

    @property
    def block_bytes(self) -> int:
        return self.bytes_per_token * self.block_size

    @property
    def context(self) -> int:
        return self.max_model_len or self.model_positions

    @property
    def context_blocks(self) -> int:
        return -(-self.context // self.block_size)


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


def host_memory_total(ram: int, cgroup_limits: Sequence[int]) -> int:
    return min([ram, *(limit for limit in cgroup_limits if limit > 0)])


def share_memory(
    device: DeviceFacts, footprint: Footprint, demand: CacheDemand, *, host_memory: bool
) -> Budget:
    free, warnings = _usable_free_memory(device)
    useful_blocks = demand.max_num_seqs * demand.context_blocks
    requested = _request(device.total_memory, free, footprint, demand, host_memory)
    available = max(0, requested.value - footprint.total)
    blocks = min(available // demand.block_bytes, useful_blocks)
    used = footprint.total + blocks * demand.block_bytes
    # A host's cache pages are touched only when used, so it may be promised more than is free.
    ceiling = device.total_memory if host_memory else free
    if used > ceiling and blocks:
        raise HexinferError(_overdrawn(device, used, ceiling, footprint, demand))
    if blocks < (demand.context_blocks if demand.max_model_len else 1):
        raise HexinferError(_short(device, available, ceiling, footprint, demand))
    if used > free:
        warnings += (f"Only {format_bytes(free)} of the {format_bytes(used)} planned is free.",)
    return Budget(
        total=device.total_memory,
        requested=attrs.evolve(requested, warnings=warnings + requested.warnings),
        footprint=footprint,
        kv_cache=blocks * demand.block_bytes,
        blocks=blocks,
        max_model_len=_fit_context(blocks, demand),
    )


def _usable_free_memory(device: DeviceFacts) -> tuple[int, tuple[str, ...]]:
    free, total = device.free_memory, device.total_memory
    if device.free_memory_error is not None:
        problem = f"failed ({device.free_memory_error})"
    elif free is not None and not 0 < free <= total:
        problem = f"says {format_bytes(free)} of {format_bytes(total)}"
    else:
        return free or total, ()
    return total, (f"The free-memory query on {device.name} {problem}; budgeting from the total.",)


def _request(
    total: int, free: int, footprint: Footprint, demand: CacheDemand, host_memory: bool
) -> Decision[int]:
    if demand.cache_bytes is not None:
        return Decision(footprint.total + demand.cache_bytes, "set by --kv-cache-memory-bytes")
    if demand.utilization is not None:
        return Decision(int(total * demand.utilization), f"{demand.utilization:g} as requested")
    default = _HOST_UTILIZATION if host_memory else _DEVICE_UTILIZATION
    requested, reason = int(total * default), f"{default:g} of the total, the default"
    warnings: tuple[str, ...] = ()
    needed = footprint.total + demand.context_blocks * demand.block_bytes
    if host_memory and needed > requested and 2 * footprint.total > requested:
        requested, reason = min(needed, int(total * _HOST_UTILIZATION_LIMIT)), "grown for the model"
        warnings = (f"The model needs more than {default:g} of memory, so the budget has grown.",)
    if requested > free:
        requested, reason = free, "what is free"
        if footprint.total + demand.max_num_seqs * (needed - footprint.total) > free:
            warnings = (f"The budget shrinks to the {format_bytes(free)} that is free.",)
    return Decision(requested, reason, warnings)


def _fit_context(blocks: int, demand: CacheDemand) -> Decision[int]:
    if demand.max_model_len is not None:
        return Decision(demand.max_model_len, "as requested")
    if blocks >= demand.context_blocks:
        return Decision(demand.model_positions, "the model's own limit")
    fits = blocks * demand.block_size
    warning = f"The context is cut from {demand.model_positions} to {fits} tokens to fit the cache."
    return Decision(fits, "what the cache holds", (warning,))


def _least_cache(demand: CacheDemand) -> int:
    return (demand.context_blocks if demand.max_model_len else 1) * demand.block_bytes


def _short(
    device: DeviceFacts, available: int, ceiling: int, footprint: Footprint, demand: CacheDemand
) -> str:
    needed = _least_cache(demand)
    fits = available // demand.block_bytes * demand.block_size
    cures = [f"--max-model-len {fits}"] if fits else []
    if footprint.total + needed <= ceiling:
        # Ask for a whole context where there is room, not for the least that would start.
        cache = min(demand.context_blocks * demand.block_bytes, ceiling - footprint.total)
        cures.append(f"--kv-cache-memory-bytes {cache}")
    tokens = demand.max_model_len or demand.block_size
    return (
        f"A context of {tokens} tokens needs {format_bytes(needed)} of KV cache, and the budget on "
        f"{device.name} leaves {format_bytes(available)} after {_terms(footprint)}. "
        f"The longest context that fits is {fits}. {_advice(cures)}"
    )


def _overdrawn(
    device: DeviceFacts, used: int, ceiling: int, footprint: Footprint, demand: CacheDemand
) -> str:
    room = ceiling - footprint.total
    cures = []
    if room >= _least_cache(demand):
        utilization = math.floor(ceiling / device.total_memory * 100) / 100
        enough = int(device.total_memory * utilization) - footprint.total >= _least_cache(demand)
        if demand.cache_bytes is None and enough:
            cures.append(f"--gpu-memory-utilization {utilization:g}")
        cures.append(f"--kv-cache-memory-bytes {room}")
    elif room >= demand.block_bytes:
        fits = room // demand.block_bytes * demand.block_size
        cures.append(f"--kv-cache-memory-bytes {room} --max-model-len {fits}")
    return (
        f"The budget comes to {format_bytes(used)} with {_terms(footprint)}, and {device.name} has "
        f"{format_bytes(ceiling)} to give. {_advice(cures)}"
    )


def _terms(footprint: Footprint) -> str:
    rest = footprint.total - footprint.weights
    return (
        f"{format_bytes(footprint.weights)} of weights and {format_bytes(rest)} of working memory"
    )


def _advice(cures: Sequence[str]) -> str:
    if cures:
        return f"Run with {' or '.join(cures)}."
    return "Free some memory, or use a smaller or quantised model."
