"""All that two servers must share, if one's KV is to serve the other."""

import hashlib
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from ....domain.cache.spec import CacheSpec
from ....domain.dtypes import DType
from ....domain.planning.plan import Plan
from ....ports import Checkpoint, ModelSource

# They say how the file was saved, or what a fact of its own covers.
_IDLE_KEYS = ("_name_or_path", "transformers_version", "use_cache", "dtype", "torch_dtype")
_KV_SCALES = (".k_scale", ".v_scale", ".kv_scale")
_PART_BYTES = 4 << 20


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
    """Of every byte as stored, since a fine-tune may change only a few rows of one tensor."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor() as workers:
        for name in sorted(checkpoint.names):
            if not name.endswith(_KV_SCALES):
                tensor = checkpoint.read(name, (), DType.FLOAT32)
                digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
                data = tensor.reshape(-1).view(torch.uint8).numpy().data
                parts = (data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES))
                for part in workers.map(hashlib.sha256, parts):
                    digest.update(part.digest())
    return digest.hexdigest()[:32]
