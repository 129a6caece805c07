"""What a decoder is asked for."""

from typing import NamedTuple

from ..tensors import TensorReader


class StoredLayer(NamedTuple):
    tensors: TensorReader
    name: str
    """Its tensors' names are this, a dot and more."""
    outputs: int
    inputs: int
    rows: slice
    """The outputs that are wanted. The others need not be read."""
