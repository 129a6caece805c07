"""The decode speed that memory allows: each token of a lone sequence reads every active weight."""

from .footprint import linear_bytes
from .plan import Plan

_GB = 10**9
_REFERENCE_GB = 100


def decode_bytes(plan: Plan) -> int:
    """The weights that one token reads."""
    # Whole experts are read as evenly, on average, as parts of each. Stages read in turn.
    dealt = plan.sharding.whole_experts or plan.stage.count > 1
    model, share = (plan.whole_model, plan.ranks) if dealt else (plan.model, 1)
    layers = (*(layer for layer in model.linears if not layer.idle), model.head)
    return sum(linear_bytes(layer, plan.dtype, plan.quantization) for layer in layers) // share


def decode_limit(plan: Plan) -> float:
    """Tokens a second, at the bandwidth that `assumed_bandwidth` describes."""
    # Ranks on a CPU share one memory, and each GPU has its own.
    readers = plan.ranks if plan.platform.host_memory else 1
    return (plan.device.memory_bandwidth or _REFERENCE_GB * _GB) / readers / decode_bytes(plan)


def assumed_bandwidth(plan: Plan) -> str:
    if known := plan.device.memory_bandwidth:
        return f"at {known / _GB:,.0f} GB/s of memory bandwidth"
    return f"for each {_REFERENCE_GB} GB/s of memory bandwidth"


def format_limit(plan: Plan) -> str:
    limit = decode_limit(plan)
    return f"up to {limit:,.{int(limit < 10)}f} tokens/s"
