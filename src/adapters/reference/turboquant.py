"""TurboQuant's packed layers in torch. `ports.turboquant` defines the format."""

import torch
from torch import Tensor

from ...domain.cache.turboquant import FP8_BITS, PRESETS, key_edges, key_levels
from ...domain.model.spec import AttentionSpec
from ...ports import AttentionBatch, Command, LayerCache, Norm
from ...ports.ops.checks import check_packed_attend, check_packed_store
from ...ports.ops.turboquant import key_rotation
from .attention import Places, bind_attend, bind_store, read_dense, write_dense

_LARGEST = torch.finfo(torch.float16).max


class ReferencePackedAttention:
    def store(
        self,
        qkv: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        *,
        rope: Tensor,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> Command:
        check_packed_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        return bind_store(qkv, spec, batch, cache, rope, query_norm, key_norm, _write)

    def attend(
        self,
        queries: Tensor,
        spec: AttentionSpec,
        batch: AttentionBatch,
        cache: LayerCache,
        out: Tensor,
        *,
        sinks: Tensor | None = None,
    ) -> Command:
        check_packed_attend(queries, spec, batch, cache, out, sinks)
        return bind_attend(queries, spec, batch, cache, out, _read, sinks)


def _write(cache: LayerCache, name: str, scale: float, places: Places, heads: Tensor) -> None:
    bits = getattr(PRESETS[cache.dtype], name)
    if bits == FP8_BITS:
        write_dense(cache, name, scale, places, heads)
        return
    heads = heads.clamp(-_LARGEST, _LARGEST)
    if name == "key":
        codes, cache.planes["key_gain"][places] = _quantize_keys(heads, bits)
    else:
        codes, cache.planes["value_range"][places] = _quantize_values(heads, bits)
    if bits == 4:
        cache.planes[f"{name}_codes"][places] = _pack(codes, 4)
    else:
        cache.planes[f"{name}_codes"][places] = _pack(codes & 3, 2)
        cache.planes[f"{name}_top_bits"][places] = _pack(codes >> 2, 1)


def _read(cache: LayerCache, name: str, scale: float, places: Places) -> Tensor:
    bits = getattr(PRESETS[cache.dtype], name)
    if bits == FP8_BITS:
        return read_dense(cache, name, scale, places)
    codes = _unpack(cache.planes[f"{name}_codes"][places], 4 if bits == 4 else 2)
    if bits == 3:
        codes |= _unpack(cache.planes[f"{name}_top_bits"][places], 1) << 2
    if name == "value":
        minimum, step = cache.planes["value_range"][places].float().chunk(2, -1)
        return minimum + step * codes
    gain = cache.planes["key_gain"][places].float()
    rotation = key_rotation(codes.shape[-1]).to(gain.device)
    return gain * gain.new_tensor(key_levels(bits))[codes] @ rotation.T


def _quantize_keys(keys: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    rms = keys.square().mean(-1, keepdim=True).sqrt()
    turned = keys / rms.where(rms > 0, 1) @ key_rotation(keys.shape[-1]).to(keys.device)
    magnitudes = sum(turned.abs() > edge for edge in key_edges(bits))
    codes = magnitudes + (turned < 0) * 2 ** (bits - 1)
    decoded_rms = keys.new_tensor(key_levels(bits))[codes].square().mean(-1, keepdim=True).sqrt()
    return codes, (rms / decoded_rms).clamp(max=_LARGEST).half()


def _quantize_values(values: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    low, high = values.aminmax(dim=-1, keepdim=True)
    stored = torch.cat((low, (high - low) / (2**bits - 1)), -1).half()
    minimum, step = stored.float().chunk(2, -1)
    steps = ((values - minimum) / step).where(step > 0, 0)
    return steps.round().clamp(0, 2**bits - 1).long(), stored


def _pack(fields: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, device=fields.device)
    return torch.sum(fields.unflatten(-1, (-1, len(shifts))) << shifts, -1).to(torch.uint8)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, device=packed.device)
    return torch.flatten(packed[..., None] >> shifts & (2**bits - 1), -2)
