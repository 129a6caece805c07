"""Where a recurrent op finds its state, and where it leaves it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

if TYPE_CHECKING:
    from torch import Tensor


@attrs.frozen(kw_only=True, eq=False)
class StateBatch:
    """One op's view of a step. All but `pool` are int32, written by the host before the run.

    A slot holds one state of every recurrent op, in blocks of the pool that the KV cache shares.
    In slot `s`, piece `p` of this op starts at `pool[tables[s, places[p, 0]], places[p, 1]]`.

    Sequence `s` owns rows `query_starts[s]` onward, `query_counts[s]` of them. It starts from the
    state in its source. After each row that has a target, the state so far is written there. So a
    snapshot, a fork and a guess that may be rejected all need no copy. A source may be one of its
    own sequence's targets, but is no other's. Padding has no rows and no targets.
    """

    pool: Tensor
    """float32 [blocks, floats]. What was never a target holds anything."""
    tables: Tensor
    """[slots, entries]: each slot's blocks."""
    places: Tensor
    """[pieces, 2], fixed: the entry, and the offset in its block, a multiple of 16."""
    query_starts: Tensor
    query_counts: Tensor
    sources: Tensor
    """[sequences]: a slot, or -1 for zeros."""
    targets: Tensor
    """[tokens]: a slot, or -1 for none. No slot is named twice."""
