"""The room that LoRA adapters take beside a model's layers."""

from collections.abc import Sequence

from ..dtypes import DType
from .spec import LinearSpec

PANEL = 32
"""Outputs of B that lie together."""


def panels_of(outputs: int) -> int:
    return -(-outputs // PANEL)


def slot_bytes(
    layers: Sequence[LinearSpec], outputs: Sequence[int], rank: int, dtype: DType
) -> int:
    """Of one adapter's A, B and ranks, for the `outputs` that are held of one matmul's layers."""
    values = len(layers) * layers[0].inputs + PANEL * sum(map(panels_of, outputs))
    return values * rank * dtype.size + len(layers) * DType.INT32.size
