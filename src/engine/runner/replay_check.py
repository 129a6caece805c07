"""The start-up check that replaying a device's graphs computes what running the commands does."""

from __future__ import annotations

import itertools
from array import array
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...domain.cache.bundle_pool import Bundle
from ...domain.planning.plan import Plan
from ...domain.scheduling.scheduler import Chunk
from ...domain.scheduling.sequence import KindTables, StateSlots, TokenSequence
from ...ports import Program, StepShape
from ...ports.program import bucket_shapes

if TYPE_CHECKING:
    from torch import Tensor

    from .bound_model import BoundModel

# Both ways run the same kernels. This allows only for a library that varies the order of a sum.
_TOLERANCE = 0.01
_LOGITS_COMPARED = 1024
# Contexts stay this short, so that one key from the wrong place changes the result.
_LONGEST = 3


def replay_differs(bound: BoundModel, replayed: Program, eager: Program, plan: Plan) -> int | None:
    """The first step's size at which they differ. It leaves made-up tokens in the cache.

    It runs the same steps whatever it finds, so ranks that exchange within a step keep together.

    Each graph runs on tokens, positions and blocks that it has not seen, and a decode graph twice.
    It goes first, so that it cannot pass on what the eager run left behind.
    """
    import torch

    bound.sampler.rows.copy_(torch.arange(len(bound.sampler.rows)))
    vocabulary, slots = plan.model.vocab_size, _slots(plan)
    # Keys never share a block with a state here, where each could be read as the other.
    blocks = plan.memory.blocks - len(slots) * plan.cache_groups.slot_blocks
    longest = min(_LONGEST, plan.block_size, plan.max_model_len)
    buckets = bucket_shapes(plan.limits.graph_buckets * 2, plan.mixed_buckets)
    differing = None
    for turn, bucket in enumerate(buckets, start=1):
        rows = min(bucket.sequences, blocks // len(plan.cache_groups.groups))
        # Both ways must start from one state. So the last turn's first target is now no target.
        slots = slots[1:] + slots[:1]
        targets, source = (slots[:-1], slots[-1]) if len(slots) > 1 else (slots, None)
        rows = min(rows, len(targets) or rows)
        unused = (block % blocks for block in itertools.count(turn))
        spare = bucket.tokens - bucket.sequences
        length = longest if spare else 1 + turn % longest
        chunks = []
        for row in range(rows):
            tokens = [(turn * 101 + row) % vocabulary] * length
            queries = 1 if row else min(length, 1 + spare)
            sequence = _in_one_block(tokens, unused, plan)
            sequence.state = StateSlots(slot=targets[row], source=source) if slots else None
            chunks.append(Chunk(sequence, length - queries, length, samples=True))
        bound.inputs.write(chunks, {}, bound.sampler.results.tokens)
        found, expected = (_outcome(bound, program, bucket, rows) for program in (replayed, eager))
        allowed = _TOLERANCE * float(expected.nan_to_num(0, 0, 0).abs().mean())
        if not found.allclose(expected, rtol=0, atol=allowed, equal_nan=True):
            differing = differing or bucket.tokens
    return differing


def _slots(plan: Plan) -> list[Bundle]:
    """From the pool's end: one more than the largest step has sequences, if they fit."""
    cache, end = plan.cache_groups, plan.memory.blocks
    if not (width := cache.slot_blocks):
        return []
    count = min(max(plan.limits.graph_buckets) + 1, end // (width + len(cache.groups)))
    starts = range(end - count * width, end, width)
    return [Bundle(len(cache.kinds), range(start, start + width)) for start in starts]


def _in_one_block(tokens: list[int], unused: Iterator[int], plan: Plan) -> TokenSequence:
    if not plan.cache_groups.bundled:
        return TokenSequence(tokens, len(tokens), blocks=[next(unused)])
    tables = []
    for number, kind in enumerate(plan.cache_groups.kinds):
        blocks = [next(unused) for _ in kind.groups]
        tables.append(KindTables(len(blocks), array("i", blocks), 0, [Bundle(number, blocks)]))
    return TokenSequence(tokens, len(tokens), tables=tables)


def _outcome(bound: BoundModel, program: Program, bucket: StepShape, rows: int) -> Tensor:
    """Some logits, and the largest of each row.

    A pipeline's stage has neither, so it is given made-up activations, and yields its own.
    """
    import torch

    for value in bound.incoming:
        given = value[: bucket.tokens]
        given.copy_(torch.arange(given.numel(), device=given.device).view_as(given).sin())
    program.run(bucket)
    if bound.outgoing:
        return torch.cat([value[:rows] for value in bound.outgoing], 1).float().cpu()
    logits = bound.sampler.logits[:rows]
    return torch.cat((logits[:, :_LOGITS_COMPARED], logits.amax(1, keepdim=True)), 1).cpu()
