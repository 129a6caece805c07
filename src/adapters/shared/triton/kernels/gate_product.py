"""`x` times the sigmoid or the GELU of a gate. A program takes one span of one row."""

import triton
import triton.language as tl

from .numbers import gated
from .pdl import await_inputs
from .rows import row_at


@triton.jit
def gate_product(
    gate, x, out, GELU: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr, PDL: tl.constexpr
):
    await_inputs(PDL)
    spans: tl.constexpr = (WIDTH + SPAN - 1) // SPAN
    row, columns = tl.program_id(0) // spans, tl.program_id(0) % spans * SPAN + tl.arange(0, SPAN)
    live = columns < WIDTH
    gates = tl.load(row_at(gate, row) + columns, live, 0.0).to(tl.float32)
    y = tl.load(row_at(x, row) + columns, live, 0.0).to(tl.float32)
    y = gated(gates, y, True) if GELU else tl.sigmoid(gates) * y
    tl.store(row_at(out, row) + columns, y, live)
