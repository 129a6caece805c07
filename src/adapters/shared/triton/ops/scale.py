"""The scale op. A program takes one span of one row."""

import attrs
import triton
import triton.language as tl
from torch import Tensor

from .....ports import Command, Scaling, check_scale
from ..arguments import matrix
from ..kernels.numbers import clamp_index, softcap
from ..kernels.pdl import await_inputs
from ..kernels.rows import row_at
from ..launch import Launch, pieces, rows_command
from ..target import Target

_SPAN = 1024


@triton.jit(do_not_specialize=["count"])
def scale(
    x, factor, factors, count, positions, cap, residual, out,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    spans: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, columns = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    live = columns < WIDTH
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32) * factor
    if factors is not None:
        y *= tl.load(factors + clamp_index(tl.load(positions + row), count))
    if cap is not None:
        y = softcap(y, cap)
    if residual is not None:
        y += tl.load(row_at(residual, row) + columns, live, 0.0).to(tl.float32)
    tl.store(row_at(out, row) + columns, y, live)


@attrs.frozen
class TritonScale:
    _target: Target

    def bind(
        self,
        x: Tensor,
        scaling: Scaling,
        out: Tensor,
        *,
        residual: Tensor | None = None,
        logits: bool = False,
    ) -> Command:
        check_scale(x, scaling, out, residual)
        factors, positions = scaling.by_position or (None, None)
        launch = Launch(
            scale,
            warps=4,
            x=matrix(x),
            factor=float(scaling.factor),
            factors=factors,
            count=0 if factors is None else len(factors),
            positions=positions,
            cap=scaling.softcap and float(scaling.softcap),
            residual=matrix(residual),
            out=matrix(out),
            WIDTH=out.shape[1],
            SPAN=_SPAN,
            PDL=self._target.tuning.pdl,
        )
        spans = pieces(out.shape[1], _SPAN)
        capacity = min(len(t) for t in (x, out, residual, positions) if t is not None)
        return rows_command([lambda rows: launch(rows * spans)], capacity, selects=logits)


def create(target: Target) -> TritonScale:
    return TritonScale(target)
