"""The squared ReLU op. A program takes one span of one row."""

import attrs
import triton
import triton.language as tl
from torch import Tensor

from .....ports import Command
from .....ports.ops.gates import check_relu2
from ..arguments import matrix
from ..kernels.numbers import relu2
from ..kernels.pdl import await_inputs
from ..kernels.rows import row_at
from ..launch import Launch, pieces, rows_command
from ..target import Target

_SPAN = 1024


@triton.jit
def squared_relu(x, out, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    spans: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, columns = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    live = columns < WIDTH
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32)
    tl.store(row_at(out, row) + columns, relu2(y), live)


@attrs.frozen
class TritonRelu2:
    _target: Target

    def bind(self, x: Tensor, out: Tensor) -> Command:
        check_relu2(x, out)
        launch = Launch(
            squared_relu,
            warps=4,
            x=matrix(x),
            out=matrix(out),
            WIDTH=out.shape[1],
            SPAN=_SPAN,
            PDL=self._target.tuning.pdl,
        )
        spans = pieces(out.shape[1], _SPAN)
        return rows_command([lambda rows: launch(rows * spans)], min(len(x), len(out)))


def create(target: Target) -> TritonRelu2:
    return TritonRelu2(target)
