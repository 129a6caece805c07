"""A file's tensors under transformers' names, and what must be undone in each."""

import collections
import math
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import NamedTuple

from ....domain.checks import brief
from ....domain.dtypes import DType
from ....domain.errors import HexinferError
from .conversion import Conversion
from .header import Stored
from .settings import EMBEDDING, FREQUENCIES, LONG_FACTORS, SHORT_FACTORS, Settings

_TABLE, _HEAD = "model.embed_tokens", "lm_head"
_OUTER_NAMES = {"token_embd": _TABLE, "output_norm": "model.norm", "output": _HEAD}
_NAME = re.compile(r"(?:blk\.(\d{1,4})\.)?(.+?)(?:\.(weight|bias|scale))?")
# Every other tensor's name has a last word.
_BARE = ("ssm_a", "ssm_d")
# They are floats whatever the rest is, so they say nothing of the model's dtype.
_ROUTERS = (".gate.weight", ".router.weight", ".router.proj.weight", ".shared_expert_gate.weight")
_INDEXER_WEIGHTS = ".weights_proj.weight"
_ONE_ROW = ("ffn_gate_inp_shexp", "token_types", "cls.output")
_GATE_UP = "ffn_gate_up_exps"
_MOST_EXPERTS = 4096


class Mapped(NamedTuple):
    stored: Stored
    floats: bool
    """It is read as floats. Otherwise it is a quantised layer, and is read as its blocks."""
    permuted_heads: int = 0
    shift: float = 0
    latent_values: Stored | None = None
    """With it, `stored` is the keys' half of MLA's expansion, transposed head by head."""

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.stored.shape
        if self.latent_values:
            return shape[0] * (shape[2] + self.latent_values.shape[1]), shape[1]
        return shape if self.floats else (shape[0], self.stored.type.bytes_of(shape[1]))


def map_tensors(file: Settings, conversion: Conversion) -> dict[str, Mapped]:
    names, outer, mapped = conversion.layer_names, {**_OUTER_NAMES, **conversion.outer_names}, {}
    permuted = {"attn_q": file.heads, "attn_k": file.kv_heads} if conversion.permuted else {}
    for layer, stem, kind, tensor in _unfused(file, conversion):
        known, values = (outer if layer is None else names), None
        if stem == "attn_k_b":
            stem, values = "attn_kv_b", _latent_values(file, tensor)
        implied = kind != "scale" and stem in known and f"{known[stem]}.{kind}".rstrip(".")
        ours = known.get(f"{stem}.{kind}") or implied
        if not ours:
            raise _foreign(file, tensor)
        ours = ours if layer is None else f"{conversion.layers}.{layer}.{ours}"
        heads = permuted.get(stem, 0)
        if heads and tensor.shape[0] % (2 * heads):
            raise _misshapen(file, tensor)
        shift = conversion.norm_shift if ours.endswith("norm.weight") and stem != "ssm_norm" else 0
        tensor = tensor._replace(shape=_original_shape(stem, kind, tensor.shape))
        for name, each in _experts(file, ours, stem, tensor) if "*" in ours else [(ours, tensor)]:
            plain = isinstance(each.type.format, DType)
            floats = plain or len(each.shape) != 2 or name.endswith(_ROUTERS)
            mapped[name] = Mapped(each, floats, heads, shift, values)
    return mapped


def storage_config(mapped: Mapping[str, Mapped]) -> dict[str, object]:
    """The `dtype` and any `quantization_config`."""
    layers, weights = collections.defaultdict(list), collections.Counter[str]()
    floats = collections.Counter[object]()
    for name, each in mapped.items():
        kind, size = each.stored.type, math.prod(each.stored.shape)
        if not each.floats:
            layers[kind.name].append(name.removesuffix(".weight"))
            weights[kind.name] += size
            if each.stored.name == EMBEDDING and f"{_HEAD}.weight" not in mapped:
                layers[kind.name].append(_HEAD)
        elif len(each.stored.shape) > 1 and not name.endswith((*_ROUTERS, _INDEXER_WEIGHTS)):
            floats[kind.format] += size
    # Where no matrix is 16 bits, bfloat16 has the range for any model's activations.
    dtype = max(DType.BFLOAT16, DType.FLOAT16, key=floats.__getitem__)
    if not layers:
        return {"dtype": (dtype if floats[dtype] else DType.FLOAT32).value}
    types = {name: {"layers": layers[name], "weights": weights[name]} for name in layers}
    return {"dtype": dtype.value, "quantization_config": {"quant_method": "gguf", "types": types}}


def _original_shape(stem: str, kind: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The converter drops and adds dimensions."""
    if stem in _ONE_ROW and kind == "weight" and len(shape) == 1:
        return (1, *shape)
    if stem in ("ssm_conv1d", "shortconv.conv") and len(shape) == 2:
        return shape[0], 1, shape[1]
    return (math.prod(shape),) if stem in (*_BARE, "ssm_norm") else shape


def _unfused(
    file: Settings, conversion: Conversion
) -> Iterator[tuple[int | None, str, str, Stored]]:
    """Each tensor's layer, stem and last word. What the converter may join comes apart."""
    names = conversion.layer_names
    for tensor in file.tensors.values():
        if tensor.name in (FREQUENCIES, SHORT_FACTORS, LONG_FACTORS):
            continue
        if not (found := _NAME.fullmatch(tensor.name)) or bool(found[3]) == (found[2] in _BARE):
            raise _foreign(file, tensor)
        layer, stem, kind = int(found[1]) if found[1] else None, found[2], found[3] or ""
        if (layer or 0) >= file.depth or stem == "attn_v_b":
            continue
        parts = conversion.parts(file, layer or 0, stem, tensor)
        if stem == "attn_qkv" and stem not in names:
            own = file.of_layer(layer or 0, conversion.by_layer)
            keys = own.kv_heads * own.head_size
            parts = {"attn_q": own.heads * own.head_size, "attn_k": keys, "attn_v": keys}
        if parts:
            if tensor.shape[0] != sum(parts.values()) or min(parts.values()) < 1:
                raise _misshapen(file, tensor)
            for (part, rows), end in zip(parts.items(), accumulate(parts.values()), strict=True):
                yield layer, part, kind, tensor.rows(end - rows, rows)
        elif stem == _GATE_UP and stem not in names:
            yield layer, "ffn_gate_exps", kind, tensor
            yield layer, "ffn_up_exps", kind, tensor
        else:
            yield layer, stem, kind, tensor


def _experts(file: Settings, name: str, stem: str, stack: Stored) -> Iterator[tuple[str, Stored]]:
    if not (count := file.count("expert_count", 0, low=0)):
        raise _foreign(file, stack)
    rank = 2 if name.endswith(".bias") else 3
    if len(stack.shape) != rank or stack.shape[0] != count or count > _MOST_EXPERTS:
        raise _misshapen(file, stack)
    for index in range(count):
        expert = stack.item(index)
        if _GATE_UP in stack.name:
            half = expert.shape[0] // 2
            expert = expert.rows(half if stem == "ffn_up_exps" else 0, half)
        yield name.replace("*", str(index)), expert


def _latent_values(file: Settings, keys: Stored) -> Stored:
    values = file.tensors.get(keys.name.replace("attn_k_b", "attn_v_b"))
    if not values or len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2]:
        raise _misshapen(file, keys)
    return values


def _foreign(file: Settings, tensor: Stored) -> HexinferError:
    return HexinferError(
        f"{file.source} has the tensor {brief(tensor.name)}, so it is a kind of that architecture "
        "that hexinfer does not run. Use another model."
    )


def _misshapen(file: Settings, tensor: Stored) -> HexinferError:
    return HexinferError(
        f"{file.source}: the shape of {tensor.name}, {list(tensor.shape)}, does not fit the rest "
        "of the file. Fetch it again."
    )
