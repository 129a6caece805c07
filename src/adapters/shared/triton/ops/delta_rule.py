"""The gated delta rule op."""

import attrs
from torch import Tensor

from .....domain.model.recurrent import ScanSpec
from .....ports import Command
from .....ports.ops.recurrent import Decay, ScanInputs, check_delta_rule
from .....ports.ops.state import StateBatch
from ..recurrent.scan import bind_scan
from ..target import Target


@attrs.frozen
class TritonDeltaRule:
    _target: Target

    def bind(
        self,
        inputs: ScanInputs,
        beta: Tensor,
        spec: ScanSpec,
        decay: Decay,
        batch: StateBatch,
        out: Tensor,
    ) -> Command:
        check_delta_rule(inputs, beta, spec, decay, batch, out)
        return bind_scan(self._target, inputs, spec, decay, batch, out, beta=beta)


def create(target: Target) -> TritonDeltaRule:
    return TritonDeltaRule(target)
