"""Binds the sigmoid and GELU products, which share their kernel."""

from torch import Tensor

from ....ports import Command
from .arguments import matrix
from .kernels.gate_product import gate_product
from .launch import Launch, pieces, rows_command
from .target import Target


def bind_gate_product(
    target: Target, gate: Tensor, x: Tensor, out: Tensor, *, gelu: bool, span: int
) -> Command:
    launch = Launch(
        gate_product,
        warps=4,
        gate=matrix(gate),
        x=matrix(x),
        out=matrix(out),
        GELU=gelu,
        WIDTH=out.shape[1],
        SPAN=span,
        PDL=target.tuning.pdl,
    )
    spans = pieces(out.shape[1], span)
    return rows_command([lambda rows: launch(rows * spans)], min(map(len, (gate, x, out))))
