"""What a decoder is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ....domain.dtypes import DType
from ..tensors import TensorReader

if TYPE_CHECKING:
    from torch import Tensor


class StoredLayer(NamedTuple):
    tensors: TensorReader
    name: str
    """Its tensors' names are this, a dot and more."""
    outputs: int
    inputs: int
    rows: slice
    """The outputs that are wanted. The others need not be read."""

    def has(self, part: str) -> bool:
        return f"{self.name}.{part}" in self.tensors.names

    def read(self, part: str, shape: tuple[int, ...], dtype: DType | None = None) -> Tensor:
        return self.tensors.read(f"{self.name}.{part}", shape, dtype)
