"""The dtype of a quantised checkpoint's float layers, from the header of one of its files."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from ....domain.dtypes import DType
from .weight_files import WeightFiles

Header = Mapping[str, tuple[str, Sequence[int]]]
"""Each tensor's safetensors dtype, and its shape."""

_FLOATS = {"F32": DType.FLOAT32, "F16": DType.FLOAT16, "BF16": DType.BFLOAT16}


def table_shard(weights: WeightFiles) -> str:
    """The one with the embedding table, which is never quantised; or else the first."""
    tables = (shard for name, shard in weights.shard_of.items() if "embed_tokens" in name)
    return next(tables, min(weights.shards, default=""))


def float_dtype(header: Header) -> DType | None:
    """That of the largest float weight. Scales and routers are often wider than the model."""
    floats = [
        (math.prod(shape), _FLOATS[dtype])
        for name, (dtype, shape) in header.items()
        if dtype in _FLOATS and name.endswith(".weight")
    ]
    return max(floats)[1] if floats else None


def local_header(path: Path) -> Header:
    """Empty for a missing or damaged file: a plan needs none, and loading says what is wrong."""
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, framework="numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    except (SafetensorError, OSError):
        return {}
