"""All that two servers must share, if one's KV is to serve the other."""

import json
from collections.abc import Sequence

from ....domain.cache.spec import CacheSpec
from ....domain.kv_transfer.state import can_reshard
from ....domain.planning.plan import Plan
from ....ports import ModelSource
from ..fingerprint import fingerprint

# They say how the file was saved, or what a fact of its own covers.
_IDLE_KEYS = ("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype")


def gather_facts(
    plan: Plan,
    specs: Sequence[CacheSpec],
    kv_scales: Sequence[tuple[float, float]],
    source: ModelSource,
) -> dict[str, str]:
    facts = {
        f"config.{key}": json.dumps(value, sort_keys=True, default=str)
        for key, value in source.config().items()
        if value is not None and key not in _IDLE_KEYS
    }
    dummy = plan.options.load_format == "dummy"
    facts |= {
        "weights": f"dummy {plan.options.seed or 0}" if dummy else fingerprint(source.checkpoint()),
        "dtype": plan.dtype.value,
        "quantization": plan.quantization.name,
        "kv_cache_dtype": plan.kv_cache_dtype.value,
    }
    for layer, (key_scale, value_scale) in enumerate(kv_scales):
        facts[f"kv_scale.{layer}"] = f"{key_scale!r} {value_scale!r}"
    for layer, spec in enumerate(specs):
        for plane in spec.planes:
            facts[f"plane.{layer}.{plane.name}"] = f"{plane.heads} x {plane.width} {plane.dtype}"
    if plan.model.states:
        any_size = can_reshard(plan.model.states, plan.ranks)
        facts["state.ranks"] = "any" if any_size else str(plan.ranks)
        facts["state.block_size"] = str(plan.block_size)
    for op, state in enumerate(plan.whole_model.states):
        facts[f"pieces.{op}"] = f"{state.pieces} x {state.piece_size}"
    return facts
