"""All that two servers must share, if one's KV is to serve the other."""

import hashlib
import json
from collections.abc import Sequence

import torch

from ....domain.cache.spec import CacheSpec
from ....domain.dtypes import DType
from ....domain.planning.plan import Plan
from ....ports import Checkpoint, ModelSource

# They say how the file was saved, or what a fact of its own covers.
_IDLE_KEYS = ("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_PLACES = 16
_BYTES_AT_A_PLACE = 256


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
    return facts


def fingerprint(checkpoint: Checkpoint) -> str:
    """Samples every whole tensor as stored, so it is quick, and the same at any size.

    It tells one fine-tune from another. It does not find one changed weight.
    """
    digest = hashlib.sha256()
    for name in sorted(checkpoint.names):
        if not name.endswith(_KV_SCALES):
            tensor = checkpoint.read(name, (), DType.FLOAT32)
            digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
            data = tensor.reshape(-1).view(torch.uint8).numpy()
            for start in range(0, len(data), max(_BYTES_AT_A_PLACE, len(data) // _PLACES)):
                digest.update(data[start : start + _BYTES_AT_A_PLACE].tobytes())
    return digest.hexdigest()[:32]
