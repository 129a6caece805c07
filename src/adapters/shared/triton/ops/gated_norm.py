"""The gated norm op. A program holds some whole runs of one row."""

import attrs
import triton
import triton.language as tl
from torch import Tensor

from .....ports import Command, Norm
from .....ports.ops.gates import check_gated_norm
from ..arguments import matrix
from ..kernels.numbers import gated, inverse_rms
from ..kernels.pdl import await_inputs
from ..kernels.rows import row_at
from ..launch import Launch, pieces, power_of_two, rows_command
from ..target import Target

_SPAN = 1024


@triton.jit
def gated_norm(
    x, gate, weight, eps, out,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, RUNS: tl.constexpr,
    GATE_FIRST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    spans: tl.constexpr = (WIDTH // SIZE + RUNS - 1) // RUNS
    row, runs = tl.program_id(0) // spans, tl.program_id(0) % spans * RUNS + tl.arange(0, RUNS)
    dims = tl.arange(0, PADDED)[None, :]
    columns, live = runs[:, None] * SIZE + dims, (runs[:, None] < WIDTH // SIZE) & (dims < SIZE)
    gains = tl.load(weight + columns, live, 0.0)
    await_inputs(PDL)
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32)
    product = gated(tl.load(row_at(gate, row) + columns, live, 0.0).to(tl.float32), y, False)
    normed = product if GATE_FIRST else y
    scales = inverse_rms(tl.sum(normed * normed, 1, keep_dims=True), SIZE, eps)
    tl.store(row_at(out, row) + columns, product * scales * gains, live)


@attrs.frozen
class TritonGatedNorm:
    _target: Target

    def bind(
        self, x: Tensor, gate: Tensor, norm: Norm, size: int, out: Tensor, *, gate_first: bool
    ) -> Command:
        check_gated_norm(x, gate, norm, size, out)
        tuning, padded = self._target.tuning, power_of_two(size)
        runs = pieces(_SPAN, padded)
        launch = Launch(
            gated_norm,
            warps=max(4, tuning.row_warps(padded)),
            x=matrix(x),
            gate=matrix(gate),
            weight=norm.weight,
            eps=float(norm.eps),
            out=matrix(out),
            WIDTH=out.shape[1],
            SIZE=size,
            PADDED=padded,
            RUNS=runs,
            GATE_FIRST=gate_first,
            PDL=tuning.pdl,
        )
        spans = pieces(out.shape[1], runs * size)
        return rows_command([lambda rows: launch(rows * spans)], min(map(len, (x, gate, out))))


def create(target: Target) -> TritonGatedNorm:
    return TritonGatedNorm(target)
