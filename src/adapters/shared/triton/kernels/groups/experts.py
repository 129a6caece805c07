"""The experts' `grouped_matmul` and `pair_gemv`, for grouped and FP8 weights."""

import triton
import triton.language as tl

from ..epilogue import write_pairs
from ..experts import claim_tile, expert_of, tile_pairs
from ..rows import row_at
from .gemv import outputs_from, row_sums
from .matmul import tile_sums


@triton.jit
def expert_group_matmul(
    x, codes, factors, bias, gate, out, order, starts, counts,
    COUNT: tl.constexpr, COUNT_WIDTH: tl.constexpr, SHARED: tl.constexpr,
    N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr, GATE: tl.constexpr,
    ROWS: tl.constexpr, OUTPUTS: tl.constexpr, DEPTH: tl.constexpr, BY_QUADS: tl.constexpr,
    PTX: tl.constexpr,
):  # fmt: skip
    expert, place, tiles = claim_tile(counts, COUNT, COUNT_WIDTH, N, ROWS, OUTPUTS)
    if tiles == 0:
        return
    pairs, live = tile_pairs(order, starts, counts, expert, place % tiles, ROWS)
    first = place // tiles * OUTPUTS
    n = expert.to(tl.int64) * N + tl.minimum(first + tl.arange(0, OUTPUTS), N - 1)
    TURNS: tl.constexpr = (L.inputs + DEPTH - 1) // DEPTH
    x_rows = row_at(x, pairs // SHARED)
    sums = tile_sums(x_rows, live, codes, factors, n, 0, TURNS, L, DEPTH, BY_QUADS, PTX)
    write_pairs(tl.trans(sums), pairs, live, expert, first, bias, gate, out, N, PAIRS, GATE)


@triton.jit
def pair_group_gemv(
    x, codes, factors, bias, gate, out, experts,
    SHARED: tl.constexpr, N: tl.constexpr, L: tl.constexpr, PAIRS: tl.constexpr,
    GATE: tl.constexpr, OUTPUTS: tl.constexpr, THREADS: tl.constexpr, ROUTED: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    across: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    pair, first = tl.program_id(0) // across, tl.program_id(0) % across * OUTPUTS
    expert = expert_of(pair, experts, ROUTED, PDL)
    n = expert.to(tl.int64) * N + outputs_from(first, N, OUTPUTS)
    y = row_sums(row_at(x, pair // SHARED), codes, factors, n, L, THREADS, PDL and ROUTED)
    pairs = pair + tl.arange(0, 1)
    write_pairs(y, pairs, pairs >= 0, expert, first, bias, gate, out, N, PAIRS, GATE)
