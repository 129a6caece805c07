"""The checkpoint port, over a language model's files and its mmproj file."""

from collections.abc import Collection

import torch
from torch import Tensor

from ....domain.dtypes import DType
from .checkpoint import GGUFCheckpoint
from .mmproj import PATCHES, SECOND_FRAME, Mmproj


class JoinedCheckpoint:
    def __init__(self, text: GGUFCheckpoint, mmproj: Mmproj) -> None:
        self._text, self._tensors = text, mmproj.tensors
        self._vision = GGUFCheckpoint(mmproj.location.fetch(), mmproj.tensors)

    @property
    def names(self) -> Collection[str]:
        return {*self._text.names, *self._tensors} - {SECOND_FRAME}

    def read(self, name: str, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if name not in self._tensors:
            return self._text.read(name, shape, dtype)
        if self._tensors[name].stored.name != PATCHES:
            return self._vision.read(name, shape, dtype)
        # The converter makes each family's first layer a convolution of one frame.
        kernel = self._vision.read(name, (), dtype)
        if SECOND_FRAME in self._tensors:
            second = self._vision.read(SECOND_FRAME, tuple(kernel.shape), dtype)
            return torch.stack((kernel, second), min(2, kernel.dim()))
        return kernel.movedim(1, -1).flatten(1) if (len(shape), kernel.dim()) == (2, 4) else kernel
