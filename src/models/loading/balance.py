"""Rescaling layers so that 4-bit weights cost them less. In floats they compute the same.

A weight's rounding error is multiplied by its input. So where inputs are likely to be large, their
columns grow, and whatever makes those inputs shrinks by as much. The weights alone say where: a
model learns short columns for the large channels of its residual stream.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import attrs

from ...domain.model.quantization.schemes import GroupedAtLoad, Scheme
from ...ports import Norm, Weight

if TYPE_CHECKING:
    from torch import Tensor

# Beside the median. The lower bound keeps float16 activations far from overflow.
_LEAST, _MOST = 0.5, 16.0
_CACHED_ROWS = 64


class Gains(NamedTuple):
    """What a layer's columns are multiplied by, and its rows divided by."""

    columns: Tensor | None = None
    rows: Tensor | None = None

    def applied(self, weight: Weight, rows: slice = slice(None)) -> Weight:
        """To all columns of those rows. The dtype's rounding is nothing beside that of 4 bits."""
        values, bias = weight.values.clone(), weight.bias
        if self.columns is not None:
            values *= self.columns.to(values.dtype)
        if self.rows is not None:
            values /= self.rows[rows, None].to(values.dtype)
            bias = None if bias is None else bias / self.rows[rows]
        return attrs.evolve(weight, values=values, bias=bias)

    def undone_by(self, norm: Norm | None) -> Norm | None:
        if norm is None or self.columns is None:
            return norm
        return Norm(norm.weight / self.columns.to(norm.weight.device), norm.eps)


def is_balanced(scheme: Scheme | None) -> bool:
    return isinstance(scheme, GroupedAtLoad) and scheme.rotated


def attention_gains(value: Tensor) -> Gains:
    """For all layers that share an input with attention's value, whose errors matter most."""
    _, columns = _lengths(value)
    return Gains(_relative(columns**-0.75))


def mlp_gains(gate: Tensor, up: Tensor, norm: Norm | None = None) -> tuple[Gains, Gains, Gains]:
    """Those of gate, up and down."""
    (gate_rows, gate_columns), (up_rows, up_columns) = _lengths(gate), _lengths(up)
    # An inner channel's value goes with its two rows' lengths. A few are massive.
    inner, outer = _relative((gate_rows * up_rows).sqrt()), None
    if norm is not None:
        outer = _relative((norm.weight.cpu().abs() / gate_columns.hypot(up_columns)).sqrt())
    return Gains(outer), Gains(outer, inner), Gains(inner)


def _lengths(values: Tensor) -> tuple[Tensor, Tensor]:
    """Of the rows, and of the columns as shares of the whole."""
    import torch

    rows, columns = [], torch.zeros(values.shape[1])
    for some in values.split(_CACHED_ROWS):
        squares = some.float().square()
        rows.append(squares.sum(1))
        columns += squares.sum(0)
    return torch.cat(rows).sqrt(), (columns / columns.sum()).sqrt()


def _relative(gains: Tensor) -> Tensor:
    # Eighths are exact in every dtype, and hide the last bits of the sums above.
    return ((gains / gains.median()).nan_to_num(1).clamp(_LEAST, _MOST) * 8).round() / 8
