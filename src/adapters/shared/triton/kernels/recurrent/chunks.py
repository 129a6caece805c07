"""The recurrence of `steps.py` for prompts: ROWS tokens at a time, as matmuls of 16-bit operands.

Let S be the state before a chunk, g the running sum of its log decays, and D[i, j] be
exp(g[i] - g[j]) for j <= i. Then, with a row for each token:

    U = inverse(I + beta * (K @ K.T) * D below the diagonal) @ (beta * (V - exp(g) * K @ S))
    out = exp(g) * Q @ S + ((Q @ K.T) * D) @ U
    S = exp(g[-1]) * S + K.T @ (exp(g[-1] - g) * U)

Mamba-2's U is just V. Its steps, and the delta rule's norms, are factors of the rows of Q and K,
applied in float32 so that the operands stay as they came.

`prepare_chunks` computes what does not depend on S, for all chunks at once. `scan_chunks` then
walks each sequence with its columns of S in registers, in float32.

A diagonal block of a triangular matrix's inverse is that block's inverse. So any run of a chunk's
rows is a chunk too, and the walk can stop at a target wherever it lies.
"""

import triton
import triton.language as tl

from ..pdl import await_inputs
from ..rows import row_at
from ..softmax import claim
from .state import claim_tile, next_target, piece_at, place_of, rows_of
from .steps import inverse_length, read_keys, state_tile, time_step

# This decay already forgets everything. A lower one would cost `g` its precision.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit
def _invert(below, ROWS: tl.constexpr):
    """inverse(I + below), by joining diagonal blocks in pairs, which is as stable as substitution.

    With keys of length 1 no entry passes 1, so float16 holds them, more finely than bfloat16.
    """
    apart = tl.arange(0, ROWS)[:, None] ^ tl.arange(0, ROWS)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -below, 0.0))
    for level in tl.static_range(1, 8):
        if 1 << level < ROWS:
            blocks = inverse.to(tl.float16)
            between = tl.where(apart >> level == 1, -below, 0.0).to(tl.float16)
            inverse = tl.dot(tl.dot(blocks, between).to(tl.float16), blocks, inverse)
    return inverse


@triton.jit
def _square_at(squares, rows, head, H: tl.constexpr, ROWS: tl.constexpr):
    return squares + ((rows.to(tl.int64) * H.heads + head) * ROWS)[:, None] + tl.arange(0, ROWS)


@triton.jit(do_not_specialize=["tokens", "sequences", "short"])
def prepare_chunks(
    tokens, sequences, short, inputs, decay, chunks, batch,
    H: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr, ROWS: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program takes one head of one chunk of a sequence that has more than `short` rows."""
    chunk, head = tl.program_id(0) // H.heads, tl.program_id(0) % H.heads
    _, first, end = claim_tile(batch, chunk, sequences, tokens, short, ROWS, SEQUENCES)
    await_inputs(PDL)
    if end == 0:
        return
    rows, dims = first + tl.arange(0, ROWS), tl.arange(0, KEYS)[None, :]
    live = rows < end
    q = read_keys(inputs.q, rows[:, None], head, dims, live[:, None], H)
    k = read_keys(inputs.k, rows[:, None], head, dims, live[:, None], H)
    dt = tl.load(row_at(inputs.dt, rows) + head, live, 0.0)
    step = time_step(dt, tl.load(decay.bias + head), decay.limits)
    logs = tl.load(decay.rate + head) * step
    g = tl.cumsum(tl.where(logs < _LEAST_LOG_DECAY, _LEAST_LOG_DECAY, logs), 0)
    if inputs.beta is None:
        q_factors, k_factors = tl.full([ROWS], 1.0, tl.float32), step
    else:
        q_factors, k_factors = inverse_length(q, 1) * H.key_size**-0.5, inverse_length(k, 1)
    tl.store(row_at(chunks.g, head) + rows, g, live)
    tl.store(row_at(chunks.q_factors, head) + rows, q_factors, live)
    tl.store(row_at(chunks.k_factors, head) + rows, k_factors, live)

    ahead = rows[:, None] - rows[None, :]
    weights = tl.where(ahead >= 0, tl.exp(g[:, None] - g[None, :]) * k_factors[None, :], 0.0)
    scores = tl.dot(q, tl.trans(k)) * q_factors[:, None] * weights
    tl.store(_square_at(chunks.scores, rows, head, H, ROWS), scores, live[:, None])
    if inputs.beta is not None:
        beta = tl.sigmoid(tl.load(row_at(inputs.beta, rows) + head, live, 0.0).to(tl.float32))
        overlaps = tl.dot(k, tl.trans(k)) * (beta * k_factors)[:, None] * weights
        solved = _invert(tl.where(ahead > 0, overlaps, 0.0), ROWS) * beta[None, :]
        tl.store(_square_at(chunks.solved, rows, head, H, ROWS), solved, live[:, None])


@triton.jit
def _advance(
    state, start, first, end, inputs, chunks, skip, out, head, columns,
    H: tl.constexpr, ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Over rows `first` to `end` of the sequence that begins at `start`."""
    dims, outputs = tl.arange(0, state.shape[0])[None, :], head * H.value_size + columns
    logs, done = row_at(chunks.g, head), (first - start) % ROWS
    before = tl.load(logs + first - 1, done > 0, 0.0)
    if skip is not None:
        through = tl.load(skip + head)
    for top in tl.range(first - done, end, ROWS, num_stages=STAGES):
        rows = top + tl.arange(0, ROWS)
        live = (rows >= first) & (rows < end)
        cells = live[:, None] & (columns < H.value_size)
        after = tl.load(logs + tl.minimum(top + ROWS, end) - 1)
        g = tl.load(logs + rows, live, 0.0)
        q_factors = tl.load(row_at(chunks.q_factors, head) + rows, live, 0.0)
        k_factors = tl.load(row_at(chunks.k_factors, head) + rows, live, 0.0)
        q = read_keys(inputs.q, rows[:, None], head, dims, live[:, None], H)
        k = read_keys(inputs.k, rows[:, None], head, dims, live[:, None], H)
        v = tl.load(row_at(inputs.v, rows)[:, None] + outputs, cells, 0.0)
        scores = tl.load(_square_at(chunks.scores, rows, head, H, ROWS), live[:, None], 0.0)

        kept, old = tl.exp(tl.minimum(g - before, 0.0)), state.to(k.dtype)
        y = tl.dot(q, old) * (kept * q_factors)[:, None]
        if skip is None:
            solved = tl.load(_square_at(chunks.solved, rows, head, H, ROWS), live[:, None], 0.0)
            missing = v.to(tl.float32) - tl.dot(k, old) * (kept * k_factors)[:, None]
            u = tl.dot(solved, missing.to(k.dtype))
        else:
            u = v.to(tl.float32)
            y += through * u
        y = tl.dot(scores, u.to(k.dtype), y)
        tl.store(row_at(out, rows)[:, None] + outputs, y, cells)
        written = u * (tl.exp(after - g) * k_factors)[:, None]
        state = state * tl.exp(after - before) + tl.dot(tl.trans(k), written.to(k.dtype))
        before = 0.0
    return state


@triton.jit(do_not_specialize=["tokens", "sequences", "short", "lanes"])
def scan_chunks(
    tokens, sequences, short, lanes, inputs, chunks, skip, out, batch,
    H: tl.constexpr, SEQUENCES: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The sequences of more than `short` rows are dealt out to so many `lanes` of programs."""
    lane, head, columns, cells, held = state_tile(H, KEYS, VALUES)
    place = place_of(batch, head)
    _, counts = rows_of(batch, tl.arange(0, SEQUENCES), sequences, tokens)
    long = (counts > short).to(tl.int32)
    await_inputs(PDL)
    for index in range(lane, tl.sum(long), lanes):
        sequence = claim(long, index)[0]
        start, count = rows_of(batch, sequence, sequences, tokens)
        source, resumes = piece_at(batch, place, tl.load(batch.sources + sequence))
        state = tl.load(source + cells, held & resumes, 0.0)
        tl.debug_barrier()
        row, end = start, start + count
        while row < end:
            stop = next_target(batch, row, end - 1) + 1
            target, wanted = piece_at(batch, place, tl.load(batch.targets + stop - 1))
            state = _advance(
                state, start, row, stop, inputs, chunks, skip, out, head, columns, H, ROWS, STAGES
            )
            tl.store(target + cells, state, held & wanted)
            row = stop
