"""Mamba-2's scan."""

from torch import Tensor

from .....domain.model.recurrent import ScanSpec
from .....ports import Command
from .....ports.ops.recurrent import Decay, ScanInputs, check_mamba_scan
from .....ports.ops.state import StateBatch
from ..commands import Context, NativeOp
from ..recurrent import scan_numbers, scan_tensors


class NativeMambaScan(NativeOp):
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
        tensors = scan_tensors(inputs, decay, batch) | {"skip": skip, "out": out}
        return self._named("mamba_scan", tensors, scan_numbers(spec, decay))


def create(context: Context) -> NativeMambaScan:
    return NativeMambaScan(context)
