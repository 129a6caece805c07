"""The `triton_attn` backend."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import attrs
import torch
import triton.language as tl
from torch import Tensor

from ....domain.dtypes import KVDType
from ....domain.errors import HexinferError
from ....domain.model.spec import AttentionSpec
from ....domain.planning.kv_dtype import kv_dtype_refusal
from ....ports import (
    AttentionBatch,
    Command,
    LayerCache,
    Norm,
    StepShape,
    check_attend,
    check_store,
)
from ....ports.ops.checks import check_declared
from .arguments import matrix, triton_dtype
from .batch import batch_arguments
from .declaration import TRITON_ATTENTION
from .kernels.attention import decode, extend, prefill
from .kernels.cache import rotate_and_store
from .kernels.one_token import store_and_decode
from .launch import (
    AttendCommand,
    DeviceCommand,
    Launch,
    StoreCommand,
    pieces,
    power_of_two,
    taken_by,
    within,
)
from .split_kv import bind_join, most_split_rows, partial_results
from .target import Target
from .tuning import SMALLEST_TILE, AttentionJob, AttentionTiles


@attrs.frozen(kw_only=True)
class Heads:
    """What the kernels are compiled for. A `width` is a size rounded up to a power of two."""

    kv_heads: int
    group: int
    group_width: int
    size: int
    width: int
    block_size: int
    int8: bool
    fp8: bool
    largest: float
    window: int | None = None
    softcap: float | None = None
    operand: object = None
    paired: bool = False
    """8-bit values are read two at a time."""
    split_rows: int = 0
    """The most rows of a sequence whose keys are split."""
    packed: object = None
    """TurboQuant's codes, in place of elements."""


Prefill = Callable[[int, int], None]
"""Queues attention for a step's longer sequences, given its counts of tokens and sequences."""
OwnPrefill = Callable[[Target, AttentionBatch, Heads, Mapping[str, Any]], Prefill | None]
"""Binds a kernel that one kind of device has, to the portable one's arguments. It may decline."""


class _Plane(NamedTuple):
    data: Tensor
    strides: tuple[object, ...]
    scale: float
    scales: Tensor
    scale_strides: tuple[object, ...]


class CacheSide(Protocol):
    """The keys or the values, in any format, as a kernel's argument."""

    @property
    def data(self) -> Tensor: ...

    @property
    def scale(self) -> float: ...


@attrs.frozen
class TritonAttention:
    _target: Target
    _own_prefill: OwnPrefill | None = None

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
        check_store(qkv, spec, batch, cache, rope, query_norm, key_norm)
        check_declared(TRITON_ATTENTION, qkv, spec, cache)
        heads = self._heads(spec, cache)
        launch = Launch(
            rotate_and_store,
            warps=self._target.tuning.row_warps(heads.group_width * heads.width),
            qkv=qkv,
            qkv_stride=qkv.stride(0),
            positions=batch.positions,
            slots=batch.slots,
            rope=rope,
            rope_stride=rope.stride(0),
            rope_rows=len(rope),
            query_norm=query_norm and query_norm.weight,
            query_eps=float(query_norm.eps if query_norm else 0),
            key_norm=key_norm and key_norm.weight,
            key_eps=float(key_norm.eps if key_norm else 0),
            keys=_plane(cache, "key", cache.key_scale),
            values=_plane(cache, "value", cache.value_scale),
            blocks=len(cache.planes["key"]),
            H=heads,
            PDL=self._target.tuning.pdl,
        )
        capacity = min(len(qkv), len(batch.positions), len(batch.slots))

        def queue(shape: StepShape) -> None:
            if within(shape.tokens, capacity):
                launch(shape.tokens * spec.kv_heads)

        return StoreCommand(queue, launch.arguments, capacity)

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
        check_attend(queries, spec, batch, cache, out, prefix_lm=True, sinks=sinks)
        check_declared(TRITON_ATTENTION, queries, spec, cache)
        stored = cache.planes["key"]
        operand = _operand(queries.dtype, stored.dtype)
        heads = attrs.evolve(
            self._heads(spec, cache),
            window=spec.window,
            softcap=spec.softcap,
            operand=triton_dtype(operand),
            paired=_pairs_up(cache.planes["value"]),
        )
        job = AttentionJob(heads.width, stored.element_size(), operand.itemsize)
        keys = _plane(cache, "key", cache.key_scale)
        values = _plane(cache, "value", cache.value_scale)
        target, own = self._target, self._own_prefill
        return bind_attend(target, queries, spec, batch, out, heads, job, keys, values, sinks, own)

    def _heads(self, spec: AttentionSpec, cache: LayerCache) -> Heads:
        if refusal := kv_dtype_refusal(cache.dtype, self._target.facts):
            raise HexinferError(refusal)
        stored, group = cache.planes["key"], spec.heads // spec.kv_heads
        int8 = cache.dtype is KVDType.INT8_PER_TOKEN_HEAD
        return Heads(
            kv_heads=spec.kv_heads,
            group=group,
            group_width=power_of_two(group),
            size=spec.head_size,
            width=power_of_two(max(spec.head_size, 2 * SMALLEST_TILE)),
            block_size=stored.shape[1],
            int8=int8,
            fp8=cache.dtype.uses_fp8,
            largest=127.0 if int8 else torch.finfo(stored.dtype).max,
        )


def bind_attend(
    target: Target,
    queries: Tensor,
    spec: AttentionSpec,
    batch: AttentionBatch,
    out: Tensor,
    heads: Heads,
    job: AttentionJob,
    keys: CacheSide,
    values: CacheSide,
    sinks: Tensor | None,
    own: OwnPrefill | None = None,
) -> Command:
    narrow = target.tuning.decode(job)
    ranges, most_sequences, _ = batch_arguments(batch)
    most_tokens = min(len(queries), len(out))
    if batch.horizons is not None:
        most_tokens = min(most_tokens, len(batch.horizons))
    runs = max(1, target.tuning.processors * narrow.residents // spec.kv_heads)
    shared = {
        "queries": matrix(queries),
        "out": matrix(out),
        **ranges,
        "horizons": batch.horizons,
        "sinks": sinks,
        "keys": keys,
        "values": values,
        "blocks": len(keys.data),
        "scale": spec.scale * keys.scale * math.log2(math.e),
    }
    bound = own(target, batch, heads, shared) if own else None
    queue_prefill = bound or _bind_prefill(target, batch, job, heads, shared)
    launch_decode = Launch(
        decode,
        warps=narrow.warps,
        stages=narrow.stages,
        partial=partial_results(
            target, (runs + most_sequences) * spec.kv_heads, heads.group, heads.width
        ),
        pieces=runs,
        H=heads,
        ROWS=narrow.rows,
        KEYS=narrow.keys,
        PDL=target.tuning.pdl,
        **shared,
    )

    def queue(shape: StepShape) -> None:
        tokens = within(shape.tokens, most_tokens)
        sequences = within(shape.sequences, most_sequences)
        if tokens > sequences > 0:
            queue_prefill(tokens, sequences)
        if tokens and sequences:
            launch_decode((runs + sequences - 1) * spec.kv_heads, tokens, sequences)

    def fuse(store: StoreCommand) -> Command:
        single = _bind_one_token(target, job, heads, {**store.arguments, **shared})
        fits = min(most_tokens, most_sequences, store.capacity) > 0

        def queue_both(shape: StepShape) -> None:
            if single and shape.tokens == shape.sequences == 1 and fits:
                single()
            else:
                store.run(shape)
                queue(shape)

        return DeviceCommand(queue_both)

    return AttendCommand(queue, fuse)


def _bind_one_token(
    target: Target, job: AttentionJob, heads: Heads, shared: Mapping[str, Any]
) -> Callable[[], None] | None:
    choice = target.tuning.one_token(job)
    if choice is None or heads.int8 or heads.packed or heads.group > choice[0].rows:
        return None
    tiles, held = choice
    runs = max(1, target.tuning.processors * tiles.residents // heads.kv_heads)
    programs = runs * heads.kv_heads
    launch = Launch(
        store_and_decode,
        warps=tiles.warps,
        stages=tiles.stages,
        partial=partial_results(target, programs, heads.group, heads.width),
        pieces=runs,
        ROWS=tiles.rows,
        HELD=held,
        KEYS=tiles.keys,
        **taken_by(store_and_decode, {**shared, "H": heads}),
    )
    return lambda: launch(programs)


def _bind_prefill(
    target: Target,
    batch: AttentionBatch,
    job: AttentionJob,
    heads: Heads,
    shared: Mapping[str, Any],
) -> Prefill:
    wide, split = target.tuning.prefill(job), target.tuning.extend(job)
    runs = max(1, target.tuning.processors * split.residents // heads.kv_heads)
    split_rows = most_split_rows(batch, heads.block_size, runs, split.rows)
    heads = attrs.evolve(heads, split_rows=split_rows, paired=False)
    queue_extend = _bind_extend(target, split, runs, heads, shared) if split_rows else None
    launch = Launch(
        prefill,
        warps=wide.warps,
        stages=wide.stages,
        H=heads,
        ROWS=wide.rows,
        KEYS=wide.keys,
        PDL=target.tuning.pdl,
        **shared,
    )

    def queue(tokens: int, sequences: int) -> None:
        tiles = pieces(tokens * heads.group, wide.rows) + sequences - 1
        launch(tiles * heads.kv_heads, tokens, sequences)
        if queue_extend:
            queue_extend(tokens, sequences)

    return queue


def _bind_extend(
    target: Target, tiles: AttentionTiles, runs: int, heads: Heads, shared: Mapping[str, Any]
) -> Prefill:
    programs, out = runs * heads.kv_heads, shared["out"].data
    slots, join = bind_join(target, programs, tiles.rows, heads.width, heads.size, out)
    launch = Launch(
        extend,
        warps=tiles.warps,
        stages=tiles.stages,
        slots=slots,
        pieces=runs,
        H=heads,
        ROWS=tiles.rows,
        KEYS=tiles.keys,
        PDL=target.tuning.pdl,
        **taken_by(extend, shared),
    )

    def queue(tokens: int, sequences: int) -> None:
        launch(programs, tokens, sequences)
        join()

    return queue


def _plane(cache: LayerCache, name: str, scale: float) -> _Plane:
    values = cache.planes[name]
    scales = cache.planes.get(f"{name}_scale", values)  # read only for int8
    scale = float(scale) if cache.dtype.uses_fp8 else 1.0
    return _Plane(values, plane_strides(values), scale, scales, plane_strides(scales))


def plane_strides(plane: Tensor) -> tuple[object, ...]:
    return tuple(map(tl.constexpr, plane.stride()[:3]))


def _pairs_up(plane: Tensor) -> bool:
    aligned = all(each % 2 == 0 for each in (plane.data_ptr(), *plane.stride()[:3]))
    return plane.element_size() == 1 and aligned


def _operand(queries: torch.dtype, stored: torch.dtype) -> torch.dtype:
    """The type of the products: the quickest that loses nothing of the queries or the keys."""
    if stored in (queries, torch.int8):
        return queries
    if queries == torch.float32 or stored in (torch.float32, torch.bfloat16):
        return torch.float32
    return torch.float16
