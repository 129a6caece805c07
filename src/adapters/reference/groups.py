"""Grouped and FP8 layers in torch. It keeps a byte for each code, and float inputs."""

from operator import itemgetter

import torch
from torch import Tensor

from ...ports import Groups
from .int8 import rotate, slices


def grouped_matmul(x: Tensor, codes: Tensor, groups: Groups) -> Tensor:
    if groups.order is not None:
        x = x[:, groups.order]
    if groups.rotated:
        x = rotate(x)
    step = len(slices(codes)[0])
    runs = (slice(start, start + step) for start in range(0, len(codes), step))
    return torch.cat([x @ rows_of(codes, groups, run).T for run in runs], 1)


def rows_of(codes: Tensor, groups: Groups, rows: slice | Tensor) -> Tensor:
    return groups.map_rows(itemgetter(rows)).dequantize(codes[rows])
