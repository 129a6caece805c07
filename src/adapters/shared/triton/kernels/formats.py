"""The choice of cache format, made when an attention kernel is compiled."""

import triton
import triton.language as tl

from .softmax import fold_keys
from .turboquant.attention import fold_packed


@triton.jit
def fold_cache(
    state, q, factor, positions, first, end, table, keys, values, blocks, head,
    H: tl.constexpr, KEYS: tl.constexpr, MASKED: tl.constexpr, horizons=None,
):  # fmt: skip
    if H.packed is None:
        state = fold_keys(
            state, q, factor, positions, first, end, table, keys, values, blocks, head,
            H, KEYS, MASKED, horizons,
        )  # fmt: skip
    else:
        state = fold_packed(
            state, q, factor, positions, first, end, table, keys, values, blocks, head,
            H, KEYS, MASKED,
        )  # fmt: skip
    return state
