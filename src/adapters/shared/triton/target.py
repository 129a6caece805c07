"""The device that the ops are bound for."""

import math
from collections.abc import Sequence

import attrs
import torch
from torch import Tensor

from ....domain.dtypes import DType
from ....domain.platform.declaration import DeviceFacts
from ....ports import Device
from .tuning import Tuning


@attrs.frozen(eq=False)
class Target:
    device: Device
    facts: DeviceFacts
    tuning: Tuning
    _scratch: dict[str, Tensor] = attrs.field(factory=dict, init=False)

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.device.zeros((*shape[:-1], shape[-1] * dtype.itemsize), DType.UINT8).view(dtype)

    def scratch(self, purpose: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Memory that starts as zeros, and that every command with this purpose shares.

        Commands run one at a time, so each may use it until it ends.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        if purpose not in self._scratch or len(self._scratch[purpose]) < nbytes:
            self._scratch[purpose] = self.device.zeros((nbytes,), DType.UINT8)
        return self._scratch[purpose][:nbytes].view(dtype).view(*shape)
