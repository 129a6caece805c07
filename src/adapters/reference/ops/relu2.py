"""The squared ReLU op in torch."""

from torch import Tensor

from ....ports import Command, Runtime, StepShape
from ....ports.ops.gates import check_relu2
from ..command import HostCommand, leading


class ReferenceRelu2:
    def bind(self, x: Tensor, out: Tensor) -> Command:
        check_relu2(x, out)

        def run(shape: StepShape) -> None:
            leading(out, shape.tokens).copy_(leading(x, shape.tokens).float().relu().square())

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceRelu2:
    return ReferenceRelu2()
