"""The packed layers of the `turboquant` backend."""

import math
from typing import NamedTuple

import attrs
import torch
from torch import Tensor

from ....domain.cache.turboquant import PRESETS, packed_planes
from ....domain.errors import HexinferError
from ....domain.model.spec import AttentionSpec
from ....domain.planning.kv_dtype import kv_dtype_refusal
from ....ports import AttentionBatch, Command, LayerCache, Norm, StepShape
from ....ports.ops.checks import check_packed_attend, check_packed_store
from ....ports.ops.turboquant import key_rotation
from .arguments import matrix, triton_dtype
from .attention import Heads, bind_attend, plane_strides
from .kernels.turboquant.codes import packing
from .kernels.turboquant.store import rotate_and_pack, rotate_queries
from .launch import DeviceCommand, Launch, pieces, power_of_two, within
from .target import Target
from .tuning import SMALLEST_TILE, AttentionJob

# The elements that a program holds at once. As float32, both fit any device's shared memory.
_ROTATION_ELEMENTS, _QUERY_ELEMENTS = 8192, 4096


class _Side(NamedTuple):
    """The keys or the values. What a preset lacks is never read, and repeats `data`."""

    data: Tensor
    """fp8 keys, or codes as 16-bit words."""
    strides: tuple[object, ...]
    scale: float
    top_bits: Tensor
    top_strides: tuple[object, ...]
    numbers: Tensor
    """A key's gain, or a value's minimum and step as one int32."""
    number_strides: tuple[object, ...]


@attrs.frozen
class TritonPackedAttention:
    _target: Target
    _rotations: dict[tuple[int, torch.dtype], Tensor] = attrs.field(factory=dict, init=False)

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
        heads, (keys, values) = self._heads(spec, cache, qkv), _sides(spec, cache)
        launch = Launch(
            rotate_and_pack,
            warps=4,
            qkv=matrix(qkv),
            positions=batch.positions,
            slots=batch.slots,
            rope=matrix(rope),
            rope_rows=len(rope),
            query_norm=query_norm and query_norm.weight,
            query_eps=float(query_norm.eps if query_norm else 0),
            key_norm=key_norm and key_norm.weight,
            key_eps=float(key_norm.eps if key_norm else 0),
            keys=keys,
            values=values,
            blocks=len(keys.data),
            H=heads,
            ROWS=SMALLEST_TILE,
            rotation=self._rotation(heads, qkv),
            COLUMNS=_columns(heads),
        )
        capacity = min(len(qkv), len(batch.positions), len(batch.slots))

        def queue(shape: StepShape) -> None:
            if tokens := within(shape.tokens, capacity):
                launch(pieces(tokens, SMALLEST_TILE) * (spec.heads + 2 * spec.kv_heads), tokens)

        return DeviceCommand(queue)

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
        keys, values = _sides(spec, cache)

        def attention(rows: Tensor, keys: _Side) -> Command:
            heads = attrs.evolve(
                self._heads(spec, cache, rows), window=spec.window, softcap=spec.softcap
            )
            job = AttentionJob(heads.width, 1, _operand(rows).itemsize)
            return bind_attend(
                self._target, rows, spec, batch, out, heads, job, keys, values, sinks
            )

        if cache.dtype.uses_fp8:
            return attention(queries, keys)
        # The rotated queries wait in `out`: a row is read before its result is written. They are
        # shrunk so that no element outgrows the largest that was given.
        heads, growth = self._heads(spec, cache, queries), math.sqrt(spec.head_size)
        tile = _QUERY_ELEMENTS // heads.width
        rotate = Launch(
            rotate_queries,
            warps=4,
            queries=matrix(queries),
            out=matrix(out),
            shrink=1 / growth,
            H=heads,
            ROWS=tile,
            rotation=self._rotation(heads, queries),
            COLUMNS=_columns(heads),
        )
        attend = attention(out, keys._replace(scale=growth))

        def queue(shape: StepShape) -> None:
            if tokens := within(shape.tokens, min(len(queries), len(out))):
                rotate(pieces(tokens * heads.group, tile) * spec.kv_heads, tokens)
            attend.run(shape)

        return DeviceCommand(queue)

    def _heads(self, spec: AttentionSpec, cache: LayerCache, rows: Tensor) -> Heads:
        if refusal := kv_dtype_refusal(cache.dtype, self._target.facts):
            raise HexinferError(refusal)
        group = spec.heads // spec.kv_heads
        return Heads(
            kv_heads=spec.kv_heads,
            group=group,
            group_width=power_of_two(group),
            size=spec.head_size,
            width=power_of_two(max(spec.head_size, 4 * SMALLEST_TILE)),
            block_size=cache.planes["value_range"].shape[1],
            int8=False,
            fp8=cache.dtype.uses_fp8,
            largest=torch.finfo(torch.float8_e4m3fn).max,
            operand=triton_dtype(_operand(rows)),
            packed=packing(
                PRESETS[cache.dtype],
                ptx=self._target.tuning.ptx,
                paired_gains=_pairs_up(cache.planes.get("key_gain")),
            ),
        )

    def _rotation(self, heads: Heads, rows: Tensor) -> Tensor:
        """Every layer shares one copy of the matrix."""
        size, dtype = heads.size, _operand(rows)
        if (size, dtype) not in self._rotations:
            copy = self._target.zeros((size, size), dtype).copy_(key_rotation(size))
            self._rotations[size, dtype] = copy
        return self._rotations[size, dtype]


def _columns(heads: Heads) -> int:
    return min(heads.width, _ROTATION_ELEMENTS // heads.width)


def _operand(rows: Tensor) -> torch.dtype:
    """Levels and codes are exact in float16, and not in bfloat16."""
    return torch.float32 if rows.dtype == torch.float32 else torch.float16


def _sides(spec: AttentionSpec, cache: LayerCache) -> tuple[_Side, _Side]:
    planes = {plane.name: cache.planes[plane.name] for plane in packed_planes(spec, cache.dtype)}

    def side(name: str, scale: float, numbers: Tensor | None) -> _Side:
        data = planes[name] if name in planes else _words(planes[f"{name}_codes"], torch.uint16)
        tops = planes.get(f"{name}_top_bits", data)
        numbers = data if numbers is None else numbers
        return _Side(
            data,
            plane_strides(data),
            scale,
            tops,
            plane_strides(tops),
            numbers,
            plane_strides(numbers),
        )

    return (
        side("key", float(cache.key_scale), planes.get("key_gain")),
        side("value", 1.0, _words(planes["value_range"], torch.int32)),
    )


def _pairs_up(gains: Tensor | None) -> bool:
    """Whether each gain shares its 32 bits with another of the same block."""
    if gains is None or gains.data_ptr() % 4 or gains.shape[1] % 2 or gains.stride(0) % 2:
        return False
    return gains[0].is_contiguous() or gains[0].transpose(0, 1).is_contiguous()


def _words(plane: Tensor, dtype: torch.dtype) -> Tensor:
    steps = (plane.storage_offset(), *plane.stride()[:3])
    if any(step * plane.itemsize % dtype.itemsize for step in steps):
        raise HexinferError(
            f"A packed plane's rows must start at multiples of {dtype.itemsize} bytes. "
            "Make the planes with `allocate_planes`."
        )
    return plane.view(dtype)
