"""Refusing an 8-bit or smaller cache for keys that are mostly bias, as Qwen2's are.

Rounding errs in proportion to the whole key, and only its part beyond the bias tells one token from
another. The bias cannot be taken out first, since rotation turns it by each key's position.
"""

from ...domain.dtypes import MODEL_DTYPES
from ...domain.errors import HexinferError
from ...domain.model.spec import LinearSpec
from ...ports import Norm
from .encodings.stored import StoredLayer
from .layers import as_floats, read_layer
from .weights import WeightLoader

# How many times a bias may multiply the error that the same cache gives any other model.
_MOST_GROWTH = 3


def check_key_bias(weights: WeightLoader, layer: LinearSpec, norm: Norm, head_size: int) -> None:
    plan, tensors = weights.plan, weights.tensors
    if plan.kv_cache_dtype.value in MODEL_DTYPES:
        return
    first, rows = layer.stacked or (0, layer.outputs)
    scheme, keys = plan.quantization.scheme(layer.name), slice(first, first + layer.outputs)
    stored = read_layer(StoredLayer(tensors, layer.name, rows, layer.inputs, keys), scheme)
    # The normed input's elements are about as large as the norm's weights.
    spread = (as_floats(stored).float() * norm.weight.cpu()).norm(dim=1)
    bias = tensors.read(f"{layer.name}.bias", (rows,))[keys].float()
    varying, constant = (each.view(-1, head_size).norm(dim=1) for each in (spread, bias))
    growth = float((constant.hypot(varying) / varying).where(varying > 0, 1).max())
    if growth > _MOST_GROWTH:
        raise HexinferError(
            f"{layer.name}.bias is so large that a KV cache in {plan.kv_cache_dtype} would round "
            f"this model's keys {growth:.0f} times as coarsely as other models'. "
            f"Run with --kv-cache-dtype {plan.dtype}."
        )
