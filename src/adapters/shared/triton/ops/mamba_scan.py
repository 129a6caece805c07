"""Mamba-2's scan op."""

import attrs
from torch import Tensor

from .....domain.model.recurrent import ScanSpec
from .....ports import Command
from .....ports.ops.recurrent import Decay, ScanInputs, check_mamba_scan
from .....ports.ops.state import StateBatch
from ..recurrent.scan import bind_scan
from ..target import Target


@attrs.frozen
class TritonMambaScan:
    _target: Target

    def bind(
        self,
        inputs: ScanInputs,
        skip: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        check_mamba_scan(inputs, skip, spec, decay, batch, out)
        return bind_scan(self._target, inputs, spec, decay, batch, out, skip=skip)


def create(target: Target) -> TritonMambaScan:
    return TritonMambaScan(target)
