"""Binds Hopper's own prefill kernel, for the cases that it covers."""

from collections.abc import Mapping
from typing import Any

import torch
import triton

from ..shared.triton.attention import Heads, Prefill
from ..shared.triton.launch import Launch, pieces
from ..shared.triton.target import Target
from .tuning import is_hopper

# Gluon changes from release to release, and the kernel synchronises its warps by hand.
_KNOWN_TRITONS = ("3.6.", "3.7.", "3.8.", "3.9.")
_ALIGNMENT = 16


def bind_hopper_prefill(target: Target, heads: Heads, shared: Mapping[str, Any]) -> Prefill | None:
    runs = is_hopper(target.facts.cuda_capability) and triton.__version__.startswith(_KNOWN_TRITONS)
    if not runs or not _covers(heads, shared):
        return None
    from .kernels.pieces import ROWS
    from .kernels.prefill import prefill

    taken = {name: shared[name] for name in prefill.arg_names if name in shared}
    tickets = target.scratch("prefill tickets", (1,), torch.int32)
    launch = Launch(prefill, warps=4, H=heads, tickets=tickets, PDL=target.tuning.pdl, **taken)

    def queue(tokens: int, sequences: int) -> None:
        tiles = pieces(tokens * heads.group, ROWS.value) + sequences - 1
        launch(min(tiles * heads.kv_heads, target.tuning.processors), tokens, sequences)

    return queue


def _covers(heads: Heads, shared: Mapping[str, Any]) -> bool:
    """Causal attention, in one 16-bit type throughout, with rows that copy as vectors."""
    tensors = [shared[name].data for name in ("queries", "out", "keys", "values")]
    offsets = [at for t in tensors for at in (t.data_ptr(), *t.stride()[:-1])]
    return (
        heads.softcap is None
        and shared["horizons"] is None
        and shared["sinks"] is None
        and heads.size in (64, 128)
        and {tensor.dtype for tensor in tensors} in ({torch.float16}, {torch.bfloat16})
        and all(each % _ALIGNMENT == 0 for each in (heads.block_size, *offsets))
    )
