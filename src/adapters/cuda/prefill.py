"""Binds Hopper's own prefill kernels, for the cases that they cover."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import triton
from torch import Tensor

from ...ports import AttentionBatch
from ..shared.triton.attention import Heads, Prefill
from ..shared.triton.launch import Launch, pieces, taken_by
from ..shared.triton.mla.arguments import Sizes
from ..shared.triton.mla.tuning import LatentTiles
from ..shared.triton.split_kv import bind_join, most_split_rows
from ..shared.triton.target import Target
from .tuning import is_hopper

# Gluon changes from release to release, and the kernel synchronises its warps by hand.
_KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
_ALIGNMENT = 16
# By head size. Each sequence takes a word of the shared memory that the tiles leave.
_MOST_SEQUENCES = {64: 4096, 128: 4096, 256: 512}
# A piece costs about two tiles of keys besides its own, which a shorter window cannot make up for.
_SHORTEST_WINDOW = 512


def bind_hopper_prefill(
    target: Target, batch: AttentionBatch, heads: Heads, shared: Mapping[str, Any]
) -> Prefill | None:
    if not _runs_gluon(target) or not _covers(heads, shared):
        return None
    from .kernels.pieces import ROWS
    from .kernels.prefill import prefill

    processors, rows = target.tuning.processors, ROWS.value
    runs = max(1, processors // heads.kv_heads)
    heads = attrs.evolve(heads, split_rows=most_split_rows(batch, heads.block_size, runs, rows))
    slots = join = None
    if heads.split_rows:
        shape = (runs * heads.kv_heads, rows, heads.size, heads.size)
        slots, join = bind_join(target, *shape, shared["out"].data)
    launch = Launch(
        prefill,
        warps=4,
        tickets=target.scratch("prefill tickets", (1,), torch.int32),
        slots=slots,
        pieces=runs,
        H=heads,
        PDL=target.tuning.pdl,
        **taken_by(prefill, shared),
    )

    def queue(tokens: int, sequences: int) -> None:
        most = pieces(tokens * heads.group, rows) + sequences - 1 + (runs if join else 0)
        launch(min(most * heads.kv_heads, processors), tokens, sequences)
        if join:
            join()

    return queue


def hopper_latent_prefill(
    target: Target, sizes: Sizes, shared: Mapping[str, Any]
) -> tuple[Any, LatentTiles] | None:
    """For DeepSeek's sizes, whose tiles fill the shared memory."""
    tensors = [shared["given"].queries.data, shared["latents"].data, shared["rotaries"].data]
    if not (
        _runs_gluon(target)
        and (sizes.latent_size, sizes.rotary_size) == (512, 64)
        and _in_16_bits(tensors)
        and _copy_as_vectors(tensors, sizes.block_size, sizes.key_size)
    ):
        return None
    from .kernels.latent_prefill import prefill

    return prefill, LatentTiles(64, 64, warps=8, stages=1, residents=1)


def _runs_gluon(target: Target) -> bool:
    return is_hopper(target.facts.cuda_capability) and triton.__version__.startswith(_KNOWN_TRITONS)


def _covers(heads: Heads, shared: Mapping[str, Any]) -> bool:
    tensors = [shared[name].data for name in ("queries", "out", "keys", "values")]
    return (
        heads.softcap is None
        and (heads.window or _SHORTEST_WINDOW) >= _SHORTEST_WINDOW
        and shared["horizons"] is None
        and shared["SEQUENCES"] <= _MOST_SEQUENCES.get(heads.size, 0)
        and _in_16_bits(tensors[:2] if heads.fp8 else tensors)
        and _copy_as_vectors(tensors, heads.block_size)
    )


def _in_16_bits(tensors: Sequence[Tensor]) -> bool:
    return {tensor.dtype for tensor in tensors} in ({torch.float16}, {torch.bfloat16})


def _copy_as_vectors(tensors: Sequence[Tensor], *sizes: int) -> bool:
    offsets = [at for t in tensors for at in (t.data_ptr(), *t.stride()[:-1])]
    return all(each % _ALIGNMENT == 0 for each in (*sizes, *offsets))
