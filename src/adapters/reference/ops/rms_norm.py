"""The RMS norm op in torch."""

from torch import Tensor

from ....ports import Command, Norm, Runtime, StepShape, check_rms_norm
from ..command import HostCommand, leading, rms_norm


class ReferenceRMSNorm:
    def bind(
        self, x: Tensor, norm: Norm, out: Tensor, *, residual: Tensor | None = None
    ) -> Command:
        check_rms_norm(x, norm, out, residual)

        def run(shape: StepShape) -> None:
            rows = shape.tokens
            y = rms_norm(leading(x, rows).float(), norm)
            leading(out, rows).copy_(y if residual is None else y + leading(residual, rows))

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceRMSNorm:
    return ReferenceRMSNorm()
