"""The gated delta rule."""

from torch import Tensor

from .....domain.model.recurrent import ScanSpec
from .....ports import Command
from .....ports.ops.recurrent import Decay, ScanInputs, check_delta_rule
from .....ports.ops.state import StateBatch
from ..commands import Context, NativeOp
from ..recurrent import scan_numbers, scan_tensors


class NativeDeltaRule(NativeOp):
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
        tensors = scan_tensors(inputs, decay, batch) | {"beta": beta, "out": out}
        return self._named("delta_rule", tensors, scan_numbers(spec, decay))


def create(context: Context) -> NativeDeltaRule:
    return NativeDeltaRule(context)
