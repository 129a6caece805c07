"""The sigmoid product op. A program takes one span of one row."""

import attrs
import triton
import triton.language as tl
from torch import Tensor

from .....ports import Command
from .....ports.ops.gates import check_sigmoid_product
from ..arguments import matrix
from ..kernels.pdl import await_inputs
from ..kernels.rows import row_at
from ..launch import Launch, pieces, rows_command
from ..target import Target

_SPAN = 1024


@triton.jit
def sigmoid_product(gate, x, out, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr):
    await_inputs(PDL)
    spans: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, columns = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    live = columns < WIDTH
    gates = tl.load(row_at(gate, row) + columns, live, 0.0).to(tl.float32)
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32)
    tl.store(row_at(out, row) + columns, tl.sigmoid(gates) * y, live)


@attrs.frozen
class TritonSigmoidProduct:
    _target: Target

    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        check_sigmoid_product(gate, x, out)
        launch = Launch(
            sigmoid_product,
            warps=4,
            gate=matrix(gate),
            x=matrix(x),
            out=matrix(out),
            WIDTH=out.shape[1],
            SPAN=_SPAN,
            PDL=self._target.tuning.pdl,
        )
        spans = pieces(out.shape[1], _SPAN)
        return rows_command([lambda rows: launch(rows * spans)], min(map(len, (gate, x, out))))


def create(target: Target) -> TritonSigmoidProduct:
    return TritonSigmoidProduct(target)
