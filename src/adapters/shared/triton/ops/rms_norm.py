"""The RMS norm op. A program holds one whole row."""

import attrs
import triton
import triton.language as tl
from torch import Tensor

from .....ports import Command, Norm, check_rms_norm
from ..arguments import matrix
from ..kernels.numbers import inverse_rms
from ..kernels.pdl import await_inputs
from ..kernels.rows import row_at
from ..launch import Launch, power_of_two, rows_command
from ..target import Target


@triton.jit
def rms_norm(
    x, weight, eps, residual, out, WIDTH: tl.constexpr, PADDED: tl.constexpr, PDL: tl.constexpr
):
    row, columns = tl.program_id(0), tl.arange(0, PADDED)
    live = columns < WIDTH
    gains = tl.load(weight + columns, live, 0.0)
    await_inputs(PDL)
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32)
    added = 0.0 if residual is None else tl.load(row_at(residual, row) + columns, live, 0.0)
    y = y * inverse_rms(tl.sum(y * y), WIDTH, eps) * gains
    tl.store(row_at(out, row) + columns, y + added, live)


@attrs.frozen
class TritonRMSNorm:
    _target: Target

    def bind(
        self, x: Tensor, norm: Norm, out: Tensor, *, residual: Tensor | None = None
    ) -> Command:
        check_rms_norm(x, norm, out, residual)
        tuning, padded = self._target.tuning, power_of_two(out.shape[1])
        launch = Launch(
            rms_norm,
            warps=tuning.row_warps(padded),
            x=matrix(x),
            weight=norm.weight,
            eps=float(norm.eps),
            residual=matrix(residual),
            out=matrix(out),
            WIDTH=out.shape[1],
            PADDED=padded,
            PDL=tuning.pdl,
        )
        return rows_command([launch], min(len(t) for t in (x, out, residual) if t is not None))


def create(target: Target) -> TritonRMSNorm:
    return TritonRMSNorm(target)
