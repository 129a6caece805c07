"""One panel's part of a linear op, whatever its scheme."""

import torch
from torch import Tensor

from ....ports import Norm
from .groups.matmul import bind_grouped
from .launch import Step, by_rows, in_turn
from .matmul import Epilogue, bind_matmul, bind_normed_row, float_input
from .packing import Panel, Prepared, bind_prepare
from .target import Target


def bind_panel(
    target: Target,
    x: Tensor,
    panel: Panel,
    epilogue: Epilogue,
    norm: Norm | None,
    selected: Tensor | None = None,
) -> list[Step]:
    scheme, rows = panel.scheme, len(epilogue.out)
    if scheme.layout:
        return [bind_grouped(target, x, panel, epilogue, norm, selected)]
    if scheme.inputs is None:
        dtype = x.dtype if x.dtype == scheme.dtype else torch.float32
        ready, steps = float_input(target, x, dtype, panel, rows, norm, selected)
        steps.append(bind_matmul(target, Prepared(ready), panel, epilogue))
        if norm and selected is None and (row := bind_normed_row(target, x, panel, epilogue, norm)):
            return [by_rows({1: row, 2: in_turn(*steps)})]
        return steps
    prepared = Prepared(
        target.scratch("input", (rows, x.shape[1]), torch.int8),
        target.scratch("input scales", (rows,), torch.float32),
        target.scratch("input zero points", (rows,), torch.int32),
    )
    return [
        bind_prepare(target, x, scheme, prepared, norm, selected),
        bind_matmul(target, prepared, panel, epilogue),
    ]
