"""Binds the gated delta rule and Mamba-2's scan, which share their kernels."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .....domain.model.recurrent import ScanSpec
from .....ports import Command
from .....ports.ops.recurrent import Decay, ScanInputs
from .....ports.ops.state import StateBatch
from ..arguments import Matrix, matrix
from ..batch import held_sequences
from ..kernels.recurrent.chunks import prepare_chunks, scan_chunks
from ..kernels.recurrent.steps import scan_steps
from ..launch import Launch, pieces, power_of_two
from ..target import Target
from .batch import Pass, most_sequences, most_tiles, recurrent_command, states
from .tuning import ChunkTiles

# The programs that each processor is given, if a step has the prompts for them.
_RESIDENTS = 4
# Hopper's matmul instruction takes this many rows, and the state has one for each.
_FEWEST_KEYS = 64


class _Inputs(NamedTuple):
    q: Matrix | None
    k: Matrix | None
    v: Matrix | None
    dt: Matrix | None
    beta: Matrix | None


class _Decay(NamedTuple):
    rate: Tensor
    bias: Tensor
    limits: tuple[float, ...]


class _Chunks(NamedTuple):
    """Three float32 [heads, tokens], and each row of each chunk's two square matrices."""

    g: Matrix | None
    q_factors: Matrix | None
    k_factors: Matrix | None
    scores: Tensor
    solved: Tensor


def bind_scan(
    target: Target,
    inputs: ScanInputs,
    spec: ScanSpec,
    decay: Decay,
    batch: StateBatch,
    out: Tensor,
    *,
    beta: Tensor | None = None,
    skip: Tensor | None = None,
) -> Command:
    """The delta rule has `beta`, and Mamba-2 has `skip`."""
    tuning, given = target.tuning.recurrent, (inputs.q, inputs.k, inputs.v, inputs.dt, beta)
    capacity = min(len(each) for each in (*given, out) if each is not None)
    held, keys = states(batch, spec.state), power_of_two(max(spec.key_size, _FEWEST_KEYS))
    shared: dict[str, Any] = {
        "inputs": _Inputs(*map(matrix, given)),
        "decay": _Decay(decay.rate, decay.bias, tuple(map(float, decay.limits))),
        "skip": skip,
        "out": matrix(out),
        "batch": held,
        "H": spec,
        "KEYS": keys,
        "PDL": target.tuning.pdl,
    }
    launch = Launch(scan_steps, warps=tuning.steps.warps, VALUES=tuning.steps.values, **shared)
    programs = spec.heads * pieces(spec.value_size, tuning.steps.values)

    def steps(tokens: int, sequences: int, short: int) -> None:
        launch(sequences * programs, tokens, sequences, short)

    fitting = [t for t in tuning.chunks if t.shared_memory(keys) <= target.tuning.shared_memory]
    chunks = None
    # Tensor cores would round float32, and without them chunks are only more arithmetic.
    if fitting and inputs.q.dtype == inputs.k.dtype != torch.float32:
        chunks = _bind_chunks(target, spec, fitting[0], capacity, inputs.k.dtype, shared)
    return recurrent_command(held, capacity, tuning.short, steps, chunks)


def _bind_chunks(
    target: Target,
    spec: ScanSpec,
    tiles: ChunkTiles,
    capacity: int,
    dtype: torch.dtype,
    shared: dict[str, Any],
) -> Pass:
    factors = target.scratch("chunk factors", (3, spec.heads, capacity), torch.float32)
    squares = target.scratch("chunk squares", (2, capacity, spec.heads, tiles.rows), dtype)
    g, q_factors, k_factors = map(matrix, factors)
    both: dict[str, Any] = shared | {
        "chunks": _Chunks(g, q_factors, k_factors, *squares),
        "SEQUENCES": held_sequences(most_sequences(shared["batch"])),
        "ROWS": tiles.rows,
    }
    decay, skip, out = map(both.pop, ("decay", "skip", "out"))
    prepare = Launch(prepare_chunks, warps=4, decay=decay, **both)
    scan = Launch(
        scan_chunks,
        warps=tiles.warps,
        skip=skip,
        out=out,
        VALUES=tiles.values,
        STAGES=tiles.stages,
        **both,
    )
    programs = spec.heads * pieces(spec.value_size, tiles.values)
    most_lanes = pieces(_RESIDENTS * target.tuning.processors, programs)

    def queue(tokens: int, sequences: int, short: int) -> None:
        chunks, lanes = most_tiles(tokens, sequences, short, tiles.rows), min(sequences, most_lanes)
        prepare(chunks * spec.heads, tokens, sequences, short)
        scan(lanes * programs, tokens, sequences, short, lanes)

    return queue
