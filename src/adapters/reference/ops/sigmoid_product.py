"""The sigmoid product op in torch."""

from torch import Tensor

from ....ports import Command, Runtime, StepShape
from ....ports.ops.gates import check_sigmoid_product
from ..command import HostCommand, leading


class ReferenceSigmoidProduct:
    def bind(self, gate: Tensor, x: Tensor, out: Tensor) -> Command:
        check_sigmoid_product(gate, x, out)

        def run(shape: StepShape) -> None:
            rows = shape.tokens
            y = leading(gate, rows).float().sigmoid() * leading(x, rows)
            leading(out, rows).copy_(y)

        return HostCommand(run)


def create(runtime: Runtime) -> ReferenceSigmoidProduct:
    return ReferenceSigmoidProduct()
